"""Makes chosen hooks of a worker fail. The sitecustomize beside it imports it."""

import os

import wrapt

chosen, when = os.getenv("FAILING_HOOK"), os.getenv("FAILING_WHEN", "before")
reached = set()  # the hooks that have been called, each by its name and its function's
_stand_ins = {}

# Its frames must not pass for the user's, so it is compiled under another file's name.
_SOURCE = """
def failing(label, hook):
    def hook_or_fail(call):
        reached.add(label)
        if label != chosen:
            return hook(call)
        # long_work is a thread that lasts until the run has ended, so it can only fail before.
        if when == "after" and not label.startswith("long_work/"):
            hook(call)
        raise RuntimeError(f"injected in {label}")
    return hook_or_fail
"""
exec(compile(_SOURCE, "<frozen injector>", "exec"), globals())


@wrapt.when_imported("tfmem.worker.error_boundary")
def _inject(boundary):
    hooked = boundary.hooked

    def hooked_to_fail(original, hook, name, is_vital=False):
        if is_vital:
            return hooked(original, hook, name, is_vital)
        label = f"{name}/{getattr(hook, 'func', hook).__qualname__}"
        stand_in = hooked(original, globals()["failing"](label, hook), name)
        _stand_ins.setdefault(label, []).append(stand_in)
        return stand_in

    boundary.hooked = hooked_to_fail


def turn_on_again(label):
    for stand_in in _stand_ins[label]:
        stand_in.__closure__[stand_in.__code__.co_freevars.index("is_on")].cell_contents = True
