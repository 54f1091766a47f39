"""Usage: python -m benchmarks.speed [PART...]

The parts are albert, bert, cpu, plan, table, run, long_loops, plan_script, cudnn, jax, cards,
llama, torch, report, explain and callback. From cudnn to torch they need the extras [cudnn], [jax],
[hub] and [torch], with PEFT. Prints the table of docs/speed.md.
Run it on an idle machine.
"""

import functools
import json
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

from benchmarks.speed import inputs
from benchmarks.speed.timing import Cost, Line, alternately, python, seconds_until
from tfmem.device.cards import DEFAULT_CARD, find_card
from tfmem.simulator.environment import simulated_environment
from tfmem.traces.xplane import find_traces
from tfmem.units import GIB, MIB

HERE = Path(__file__).parent
ALBERT, BERT = "albert-base-v2", "bert-base-uncased"


@functools.cache
def import_seconds() -> float:
    return python("-c", "import tensorflow", times=3).seconds


def measure(command: str, model: str, *flags: str, status: int = 0) -> Cost:
    line = ["-m", f"tfmem.{command}", f"--model={model}", "--device=simulated", "--nocache"]
    return python(*line, "--json", "--output_dir=captures", *flags, status=status)


def cold(model: str, *flags: str) -> Cost:
    return measure("diagnose", model, *flags)


def run_of(cost: Cost) -> Any:
    return json.loads(cost.output)["runs"][0]


def on_card(script: str, *arguments: str, growth: bool = True, card: str = DEFAULT_CARD) -> Cost:
    with simulated_environment(find_card(card)) as variables:
        variables["TF_FORCE_GPU_ALLOW_GROWTH"] = str(growth).lower()
        return python(HERE / script, *arguments, env=variables)


def against_plain(model: str) -> Iterator[Line]:
    own, plain = alternately(lambda: cold(model), lambda: on_card("plain.py", model, "diagnose"))
    yield Line(f"`diagnose` {model} / plain script", own.seconds, "s", plain.seconds)
    peak = run_of(own)["devices"][0]["peak_bytes"]
    yield Line("its peak / the plain script's", peak / MIB, "MiB", int(plain.output) / MIB)
    yield Line("its host memory", own.host_mib, "MiB")


def albert() -> Iterator[Line]:
    yield from against_plain(ALBERT)
    small, large = alternately(lambda: cold(ALBERT), lambda: cold(ALBERT, "--batch_size=160"))
    yield Line("batch 160 / batch 16, time", large.seconds, "s", small.seconds)
    yield Line("batch 160 / batch 16, host memory", large.host_mib, "MiB", small.host_mib)


def bert() -> Iterator[Line]:
    yield from against_plain(BERT)
    again = python("-m", "tfmem.diagnose", f"--model={BERT}", "--device=simulated", times=5)
    yield Line("a repeated `diagnose` / `import tensorflow`", again.seconds, "s", import_seconds())


def cpu() -> Iterator[Line]:
    for model in (ALBERT, BERT):
        real = python(
            HERE / "plain.py", model, "train", env={**os.environ, "CUDA_VISIBLE_DEVICES": "-1"}
        )
        yield Line(
            f"`diagnose` {model} / three steps on the CPU",
            cold(model).seconds,
            "s",
            real.seconds,
        )


def plan() -> Iterator[Line]:
    one, base = alternately(lambda: measure("plan", BERT), lambda: cold(BERT))
    yield Line(f"`plan` {BERT} / `diagnose`", one.seconds, "s", base.seconds)
    plain = on_card("plain.py", BERT, "search", growth=False)
    yield Line("the same / doubling and bisection", one.seconds, "s", plain.seconds)
    found = json.loads(one.output)["plans"][0]["max_batch"]
    yield Line("its answer / that search's", found, "samples", int(plain.output))


def table() -> Iterator[Line]:
    whole = measure("plan", BERT, f"--flagfile={HERE.parents[1] / 'flags/plan_cards.flags'}")
    yield Line("4 cards x 6 lengths / `diagnose`", whole.seconds, "s", cold(BERT).seconds)


def run_script(name: str, *arguments: str) -> Cost:
    flags = ["--device=simulated", "--json", "--output_dir=captures"]
    return python("-m", "tfmem.run", *flags, HERE / "scripts" / name, *arguments)


def run() -> Iterator[Line]:
    for name in ("resnet50.py", "transformer.py", "eager_loop.py"):
        own, plain = alternately(
            functools.partial(run_script, name), functools.partial(on_card, f"scripts/{name}")
        )
        yield Line(f"`run` {name} / plain script", own.seconds, "s", plain.seconds)
        peak = run_of(own)["devices"][0]["peak_bytes"]
        yield Line("its peak / the plain script's", peak / MIB, "MiB", int(plain.output) / MIB)
    few, many = (run_script("many_ops.py", count) for count in ("8000", "80000"))
    yield Line("host memory of 80,000 eager ops / of 8,000", many.host_mib, "MiB", few.host_mib)


def long_loops() -> Iterator[Line]:
    for way, name in (("fit", "`fit`"), ("loop", "its own loop")):
        short = run_script("long_training.py", way, "10", "1")
        for what, *counts in (("1,000,000 steps", "1000000", "1"), ("200 epochs", "5000", "200")):
            long = run_script("long_training.py", way, *counts)
            assert run_of(long)["verdict"] == "fits"
            yield Line(f"`run` of {what} in {name} / of 10 steps", long.seconds, "s", short.seconds)


def plan_script() -> Iterator[Line]:
    script = [HERE / "scripts/mlp.py", "{batch}"]
    flags = ["--card=t4", "--json", "--output_dir=captures"]
    once = python("-m", "tfmem.run", *flags, "--batch_size=64", *script, times=3)
    for name, more in (("`plan`", []), ("`plan --remedies`", ["--remedies"])):
        cost = python("-m", "tfmem.plan", "--nocache", *flags, *more, *script)
        yield Line(f"{name} mlp.py / one `run` of it", cost.seconds, "s", once.seconds)
    asked = ("--nocache", "--card=t4", "--remedies", "--batch_size=256")
    first = seconds_until("A batch of 256 fits", "-m", "tfmem.plan", *asked, *script)
    yield Line("its first answer with `--batch_size` / the same", first, "s", once.seconds)


def cudnn() -> Iterator[Line]:
    run_resnet = functools.partial(run_script, "resnet50.py")
    no_cudnn = mock.patch.dict(os.environ, TFMEM_CUDNN_DIR=os.devnull)
    asked, without = alternately(run_resnet, no_cudnn(run_resnet))
    yield Line("`run` resnet50.py with [cudnn] / without", asked.seconds, "s", without.seconds)


def jax() -> Iterator[Line]:
    with mock.patch.dict(os.environ, KERAS_BACKEND="jax"):
        own, plain = alternately(
            lambda: run_script("transformer.py"),
            lambda: on_card("plain_jax.py", "transformer.py"),
        )
    yield Line("`run` transformer.py on JAX / plain script", own.seconds, "s", plain.seconds)
    peak = run_of(own)["devices"][0]["peak_bytes"]
    yield Line("its peak / the plain script's", peak / MIB, "MiB", int(plain.output) / MIB)


def cards() -> Iterator[Line]:
    flags = ("--backend=jax", "--card=l4", "--precision=bfloat16", "--batch_size=1")
    one = cold("Llama-3.2-1B", *flags)
    for count in (8, 64):
        many = cold("Llama-3.2-1B", *flags, f"--gpus={count}", "--sharding=fsdp")
        yield Line(f"Llama 3.2 1B over {count} cards / on one", many.seconds, "s", one.seconds)
        yield Line("its host memory", many.host_mib, "MiB")


def llama() -> Iterator[Line]:
    lora = ("--precision=bfloat16", "--lora_rank=8", "--batch_size=1", "--seq_length=1024")
    own = cold("Meta-Llama-3-8B", *lora, "--card=a100-80gb")
    plain = on_card("scripts/llama.py", card="a100-80gb")
    yield Line("`diagnose` Llama 3 8B with LoRA / plain script", own.seconds, "s", plain.seconds)
    peak = run_of(own)["devices"][0]["peak_bytes"]
    yield Line("its peak / the plain script's", peak / MIB, "MiB", int(plain.output) / MIB)
    yield Line("its host memory", own.host_mib, "MiB")
    large = cold("Meta-Llama-3-70B", *lora, "--card=256GiB@8.0")
    yield Line("the same of 70B / of 8B", large.seconds, "s", own.seconds)
    yield Line("its host memory", large.host_mib, "MiB")


def torch() -> Iterator[Line]:
    physical, script = (
        (8_846_374_400, 9_598_664_704),
        HERE.parent / "accuracy/replays/gpt2_torch.py",
    )
    line = ("-m", "tfmem.run", "--json", "--card=rtx-a6000", "--output_dir=captures", script, 4)
    own, peer = alternately(lambda: python(*line), lambda: on_card("mem_tracker.py", "4"))
    yield Line("`run` of GPT-2 on PyTorch / MemTracker", own.seconds, "s", peer.seconds)
    device = run_of(own)["devices"][0]
    for what, size, real in (
        ("its allocated bytes / a physical card's", device["peak_bytes"], physical[0]),
        ("its reserved bytes / a physical card's", device["pool_bytes"], physical[1]),
        ("MemTracker's one figure / the allocated bytes", int(peer.output), physical[0]),
        ("the same / the reserved bytes", int(peer.output), physical[1]),
    ):
        yield Line(what, size / MIB, "MiB", real / MIB)
    lora = ("--precision=bfloat16", "--lora_rank=8", "--batch_size=1", "--seq_length=1024")
    large = cold(
        "Meta-Llama-3-8B", *lora, "--backend=torch", "--task=causal_lm", "--card=a100-80gb"
    )
    yield Line("`diagnose` Llama 3 8B with LoRA on PyTorch", large.seconds, "s")
    yield Line("its host memory", large.host_mib, "MiB")


def report() -> Iterator[Line]:
    large = Path(run_of(measure("diagnose", "bert-large-uncased"))["capture_dir"])
    shown = python("-m", "tfmem.report", large, times=5)
    yield Line("`report` on BERT-large / `import tensorflow`", shown.seconds, "s", import_seconds())
    yield Line("its page", (large / "report.html").stat().st_size / 1e6, "MB")
    costs = []
    for events in (250_000, 1_000_000):
        count = inputs.repeat_trace(find_traces(large)[0], events, Path("long.xplane.pb"))
        cost = python("-m", "tfmem.report", "--json", "long.xplane.pb")
        costs.append((count, cost.seconds / count * 1e6, cost.host_mib * 1024 / count))
    few, many = costs
    yield Line(f"time an event, at {many[0]:,} / at {few[0]:,}", many[1], "µs", few[1])
    yield Line("host memory an event, the same", many[2], "KiB", few[2])


def explain() -> Iterator[Line]:
    failed = measure("diagnose", ALBERT, "--batch_size=400", status=3)
    log = Path(run_of(failed)["capture_dir"], "worker.log")
    usual = python("-m", "tfmem.explain", log, times=5)
    lines = len(log.read_bytes().splitlines())
    yield Line(
        f"`explain`, {lines:,} lines / `import tensorflow`",
        usual.seconds,
        "s",
        import_seconds(),
    )
    quarter, whole = (
        python("-m", "tfmem.explain", inputs.long_log(log, size, Path("long.log")))
        for size in (GIB // 4, GIB)
    )
    yield Line("a 1 GiB log / four times a quarter of it", whole.seconds, "s", 4 * quarter.seconds)
    yield Line("its host memory", whole.host_mib, "MiB")
    for name, path in inputs.refusable(Path()).items():
        yield Line(f"refusing {name}", python("-m", "tfmem.explain", path, status=2).seconds, "s")


def callback() -> Iterator[Line]:
    seconds, early, late = map(float, on_card("callback_steps.py", "logs").output.split())
    yield Line("`MemoryCallback` a step / a 100 ms step", seconds * 1000, "ms", 100)
    yield Line("host memory at step 100,000 / at 10,000", late, "MiB", early)


def main() -> None:
    every = (
        albert,
        bert,
        cpu,
        plan,
        table,
        run,
        long_loops,
        plan_script,
        cudnn,
        jax,
        cards,
        llama,
        torch,
        report,
        explain,
        callback,
    )
    parts = {part.__name__: part for part in every}
    if set(sys.argv[1:]) - parts.keys():
        raise SystemExit(__doc__)
    print("| What / against what | tfmem | Reference | Ratio |")
    print("|---|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        os.environ["TFMEM_CACHE_DIR"] = str(Path(scratch, "cache"))
        measure("diagnose", ALBERT, "--mode=load")  # so that no row pays for reading from disk
        for name in sys.argv[1:] or parts:
            for line in parts[name]():
                print(line, flush=True)


if __name__ == "__main__":
    main()
