"""Telling a leak on the host from what else moves a process's size."""

import subprocess
import sys

import pytest
from support import made_up

from tfmem.analysis import findings
from tfmem.analysis.growth import find_growth
from tfmem.capture.scripts import Growth, Leak, Sample, ScriptFacts, ScriptPhase
from tfmem.units import KIB, MIB
from tfmem.worker.script.drift import Drift


def host_rate(rise_at):
    sizes = [sum(map(rise_at, range(step))) for step in range(1, 161)]
    samples = [Sample(step, True, 0, 0, size, False) for step, size in enumerate(sizes, 1)]
    return {leak.where: leak.bytes_per_step for leak in find_growth(samples)}.get("host", 0) / MIB


@pytest.mark.parametrize(
    ("rise_at", "mib"),
    [
        (lambda step: 2 * MIB + 60 * MIB * (step in (90, 100, 102, 104)), 2),
        (lambda step: 4096 + 20 * MIB * (step % 10 == 0), 2),
        (lambda step: 4096 + 300 * MIB * (step == 100), 0),
        (lambda step: MIB - 50 * MIB * (step in (60, 110)), 0),
    ],
    ids=["a leak beside a few jumps", "a leak at every tenth step", "one jump", "a saw"],
)
def test_only_what_recurs_is_a_leak(rise_at, mib):
    assert host_rate(rise_at) == pytest.approx(mib, rel=0.05)


def carried(bytes_each, steps):
    return {"growth": Growth("a.py", "step", bytes_each, 260, None, 0, None, bytes_each * steps)}


@pytest.mark.parametrize(
    ("facts", "is_raised"),
    [
        (carried(382, 745), False),  # as was once made of TensorFlow's cache of Python numbers
        (carried(256, 10**6), False),
        (carried(256, 10**7), True),
        (carried(4 * KIB, 745), False),
        (carried(4 * KIB, 10_000), True),
        ({"leaks": [Leak("device", 256)]}, False),
        ({"leaks": [Leak("device", 512)]}, True),
    ],
)
def test_growth_on_the_card_is_a_leak_only_if_it_adds_up(facts, is_raised):
    found = findings.find(made_up(script=ScriptFacts(command=["a.py"], steps=274, **facts)))
    assert any(each.id == "leak" for each in found) == is_raised


def test_slight_growth_that_has_stopped_is_watched_until_its_rate_is_0():
    drift = Drift()
    for step in range(10_000):
        drift.add(256 * min(step, 1000) + 2 * KIB * (step % 2), 0)
        if not drift.is_worth_waiting_for(lambda: 236) and step > 1000:
            break
    assert drift.rate == 0


def test_a_batch_that_each_of_several_threads_has_handled_and_freed_is_not_counted():
    source = """if True:
        import threading
        from tfmem.worker.script.sampling import host_bytes, limit_spare_heap
        batch = lambda: len(b"x" * 2**23)
        def work():
            batch(), handled.release(), threading.Event().wait()
        batch(), limit_spare_heap()
        before, handled = host_bytes(), threading.Semaphore(0)
        for _ in range(6):
            threading.Thread(target=work, daemon=True).start(), handled.acquire()
        print(host_bytes() - before)
    """
    assert int(subprocess.check_output([sys.executable, "-c", source])) < 4 * MIB


@pytest.mark.parametrize(
    ("backend", "eager_by", "leak", "words"),
    [
        ("jax", "no_jit", Leak("host", MIB), "caches of JAX's own"),
        ("jax", None, Leak("host", MIB), "made inside the loop"),
        ("jax", "no_jit", Leak("device", MIB), "made inside the loop"),
        ("jax", "no_jit", Leak("host", MIB, "`kept`"), "piling up: `kept`"),
        ("tensorflow", "run_eagerly", Leak("host", MIB), "made inside the loop"),
    ],
)
def test_jaxs_caches_are_suspected_only_of_host_growth_in_an_eager_step(
    backend, eager_by, leak, words
):
    phases = [ScriptPhase(kind="fit", eager_by=eager_by)]
    script = ScriptFacts(command=["train.py"], steps=32, phases=phases, leaks=[leak])
    found = findings.find(made_up(backend=backend, script=script))
    [text] = [each.text for each in found if each.id == "leak"]
    assert words in text
