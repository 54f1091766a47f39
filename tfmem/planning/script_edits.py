"""The lines that make a remedy permanent in a script."""

from collections.abc import Collection, Iterator, Sequence

from tfmem.capture.plans import Edit
from tfmem.capture.scripts import ScriptFacts, Spot
from tfmem.capture.workload import BACKENDS
from tfmem.job.remedies import ACCUMULATION, REMEDIES

_FOR_TORCH = "tfmem.remedies.pytorch"


def edits_for(facts: ScriptFacts, names: Collection[str], parts: int) -> list[Edit]:
    """The lines that do what the remedies' flags do, in the order that they are to run."""

    def before(spots: Sequence[Spot | None], code: str) -> Iterator[Edit]:
        for spot in filter(None, spots):
            yield Edit(file=spot.file, line=spot.line, code=spot.indent + code.format(spot.name))

    def helper(name: str, more: str = "", module: str = "tfmem.remedies") -> str:
        return f"from {module} import {name}; {name}({{0}}{more})"

    def in_place_of(what: str, spots: Sequence[Spot], code: str) -> Iterator[Edit]:
        for spot in spots:
            yield Edit(file=spot.file, line=spot.line, code=code.format(spot.name), replaces=what)

    def in_arguments(code: str) -> Iterator[Edit]:
        return in_place_of("any such setting in TrainingArguments", training.arguments, code)

    training, edits = facts.training, list[Edit]()
    for name in (each for each in BACKENDS if each in names):
        code = f'import os; os.environ["KERAS_BACKEND"] = "{name}"'
        choice = "any choice of backend, above the imports"
        edits += (
            Edit(file=each.file, line=1, code=code, replaces=choice) for each in training.fits[:1]
        )
    if "mixed_precision" in names:
        policy = 'import {0}; {0}.mixed_precision.set_global_policy("mixed_float16")'
        edits += before([training.first_layer], policy)
        edits += before(training.in_float32, helper("autocast", module=_FOR_TORCH))
        edits += in_arguments("{0}=True")
    if "xla" in names and any(each.eager_by == "run_eagerly" for each in facts.phases):
        edits += before(training.fits, "{0}.run_eagerly = False")
    if "xla" in names or "noxla" in names:
        edits += before(training.fits, f"{{0}}.jit_compile = {'xla' in names}")
        code = f"tf.function(jit_compile={'xla' in names})"
        edits += (
            Edit(
                file=each.file,
                line=each.line,
                code=code,
                replaces=f"the tf.function of {each.name}",
            )
            for each in training.functions
        )
    if "recompute" in names:
        edits += before([*training.fits, *training.models], helper("recompute"))
        edits += before(training.modules, helper("recompute", module=_FOR_TORCH))
        edits += in_arguments("gradient_checkpointing=True")
    if "lighter_optimizer" in names:
        edits += before(training.fits, helper("lighten_optimizer"))
        edits += in_place_of(
            "the class Adam or AdamW", training.optimizers, "torch.optim.Adafactor"
        )
        edits += in_arguments('optim="adafactor"')
    if ACCUMULATION in names:
        edits += before(training.fits, helper("accumulate", f", parts={parts}"))
        edits += in_arguments(f"gradient_accumulation_steps={parts}, and 1/{parts} of the batch")
    if "expandable_segments" in names:
        code = REMEDIES["expandable_segments"].code
        edits.append(Edit(file=facts.command[0], line=1, code=code))
    return sorted(edits, key=lambda edit: (edit.file, edit.line))
