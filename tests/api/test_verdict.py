"""One verdict, which every output and every search gives alike."""

import html
import json
import re
from pathlib import Path

import pytest
from msgspec.structs import replace
from support import (
    ROOT,
    assert_one_screen,
    assert_refused,
    first_sentence,
    flowing,
    json_of,
    made_up,
    saved,
    tensor,
    tfmem_command,
)

import tfmem
from tfmem.analysis.verdict import verdict_of
from tfmem.capture.records import FailedHook, PeakRange
from tfmem.capture.scripts import Garbage, Leak, ScriptError, ScriptFacts, ScriptPhase
from tfmem.units import GIB, MIB

SMALL = "--card=4096MiB@7.5"
AMPERE = "--card=4096MiB@8.0"  # its pool is 2,250 MiB, of which a larger context can take 122
# Each sample takes 4 MiB, and then it does one thing more.
STEPS = """
import sys
import tensorflow as tf
weight = tf.Variable(1.0)
step = tf.function(lambda size: tf.fill([size, 2**20], weight) + 1)
step(tf.constant(int(sys.argv[1])))
{}
"""
OPENINGS = {
    "fits": " fits on ",
    "does_not_fit": "does not fit",
    "unknown": "It is unknown whether",
}


def verdict_in(sentence):
    [word] = (word for word, opening in OPENINGS.items() if opening in sentence)
    return word


def reasons_of(record):
    return [reason["id"] for reason in record["verdict_reasons"]]


@pytest.mark.parametrize(
    ("then", "batch", "verdict", "reasons", "statuses"),
    [
        ("", 100, "fits", [], (0, 0)),
        ("", 2000, "does_not_fit", ["out_of_memory"], (3, 3)),
        ("tf.ones(int(tf.argmax(step(9)[0])))", 100, "unknown", ["uncomputed_values"], (0, 5)),
    ],
)
def test_every_output_and_the_plan_agree(tmp_path, then, batch, verdict, reasons, statuses):
    (tmp_path / "train.py").write_text(STEPS.format(then))
    line = ("--json", "--strict", SMALL, f"--batch_size={batch}", "train.py", "{batch}")
    [run] = json_of(tfmem_command("run", *line, cwd=tmp_path), statuses[1])["runs"]
    assert (run["verdict"], reasons_of(run)) == (verdict, reasons)

    report = tfmem.load(run["capture_dir"])
    assert (report.verdict, report.fits) == (verdict, verdict == "fits")
    assert verdict_in(first_sentence(report)) == verdict
    page = Path(run["capture_dir"], "report.html").read_text()
    style, opening = re.search(r'<p class="answer (\w+)">(.*?)\. ', page).groups()
    assert (style, html.unescape(opening)) == (verdict, first_sentence(report))
    assert tfmem_command("report", run["capture_dir"]).returncode == statuses[0]

    plan = json_of(tfmem_command("plan", *line, cwd=tmp_path), statuses[1])
    [row], [smallest] = plan["plans"], plan["smallest_cards"]
    assert (row["max_batch"] >= batch) == (verdict != "does_not_fit")
    word, doubts = ("unknown", reasons) if verdict == "unknown" else ("fits", [])
    # A batch of 2,000 leaves less than 3% of the smallest card that it runs on.
    of_smallest = ("unknown", ["context_size"]) if batch == 2000 else (word, doubts)
    assert (smallest["verdict"], reasons_of(smallest)) == of_smallest
    fills_the_pool = row["pool_bytes"] - row["peak_bytes"][0] < (0.03 * 4096 + 128) * MIB
    of_largest = ("unknown", [*doubts, "context_size"]) if fills_the_pool else (word, doubts)
    assert (row["verdict"], reasons_of(row)) == of_largest
    text = flowing(Path(plan["plan_dir"], "plan.md").read_text())
    assert ("It is unknown whether" in text) == (verdict == "unknown")
    assert not (verdict == "unknown" and "is sure" in text)
    assert smallest["card"] == ("rtx-3080" if batch == 2000 else "gtx-1650")  # of 10 and 4 GB


@pytest.mark.parametrize(
    ("mib", "flags", "reasons"),
    [
        (38_400, [], ["context_size"]),  # more than the pool in any log of this card
        (38_400, ["--context_size=309"], []),
        (37_400, [], ["context_size"]),  # which leaves under 128 MiB beside the largest context
        (37_300, [], []),
        (19_990, ["--memory_limit=20000"], []),
        (39_500, ["--memory_limit=39800"], ["context_size"]),
    ],
)
def test_a_peak_that_a_larger_context_leaves_no_room_for_is_unknown(
    run_source, mib, flags, reasons
):
    source = f"import tensorflow as tf; tf.zeros([{mib}, 2**17], tf.float64)"
    words = ("--json", "--card=a100-40gb", "--memory_policy=greedy", *flags, "train.py")
    assert reasons_of(json_of(run_source(source, *words))["runs"][0]) == reasons


@pytest.mark.parametrize(("mib", "verdict", "status"), [(2115, "unknown", 3), (1990, "fits", 0)])
def test_what_fits_still_does_in_the_smallest_pool_of_its_card(run_source, mib, verdict, status):
    """With under 128 MiB left, the first tensor gets all of it, and the second fails."""
    source = f"import tensorflow as tf; kept = [tf.zeros([n, 2**18]) for n in ({mib}, 4)]"
    flags = (AMPERE, "--memory_policy=greedy")
    assert run_source(source, *flags, "--context_size=431", "train.py").returncode == status
    [run] = json_of(run_source(source, "--json", *flags, "train.py"))["runs"]
    assert run["verdict"] == verdict


GAP = """
    import {module} as backend
    first, kept = backend.zeros([{mib}, 2**18]), backend.zeros([8, 2**18])
    float(kept[0, 0])
    del first
    last = backend.zeros([{mib} + 200, 2**18])
    float(last[0, 0])
"""


def test_a_gap_counts_against_the_room_for_a_larger_context(run_source):
    source, flags = GAP.format(module="tensorflow", mib=990), (AMPERE, "--memory_policy=greedy")
    assert run_source(source, *flags, "--context_size=431", "train.py").returncode == 3
    [run] = json_of(run_source(source, "--json", *flags, "train.py"))["runs"]
    assert run["devices"][0]["peak_bytes"] < 0.6 * run["devices"][0]["pool_bytes"]
    assert reasons_of(run) == ["context_size"]
    assert "once its gaps are counted" in run["verdict_reasons"][0]["text"]


def test_so_does_a_gap_on_a_card_whose_peak_is_not_the_highest(run_source):
    source = GAP.format(module="tensorflow", mib=990)
    source += '    with backend.device("GPU:1"): more = backend.zeros([1500, 2**18])\n'
    flags = (AMPERE, "--gpus=2", "--memory_policy=greedy")
    assert run_source(source, *flags, "--context_size=431", "train.py").returncode == 3
    [run] = json_of(run_source(source, "--json", *flags, "train.py"))["runs"]
    assert reasons_of(run) == ["context_size"]


def test_so_does_a_gap_on_jax(run_source, with_jax):
    source = GAP.format(module="jax.numpy", mib=6900)
    variables = with_jax | {"XLA_PYTHON_CLIENT_MEM_FRACTION": "0.97"}
    [run] = json_of(run_source(source, "--json", "--card=t4", "train.py", env=variables))["runs"]
    assert run["devices"][0]["peak_bytes"] < 0.6 * run["devices"][0]["pool_bytes"]
    assert reasons_of(run) == ["context_size"]


@pytest.mark.parametrize(
    ("share", "mib", "reasons"), [("0.97", 14_000, ["context_size"]), ("0.75", 11_100, [])]
)
def test_on_jax_the_context_matters_only_to_a_pool_of_nearly_all_the_card(
    run_source, with_jax, share, mib, reasons
):
    source = f"import jax; jax.numpy.zeros([{mib}, 2**18]).block_until_ready()"
    variables = with_jax | {"XLA_PYTHON_CLIENT_MEM_FRACTION": share}
    [run] = json_of(run_source(source, "--json", "--card=t4", "train.py", env=variables))["runs"]
    assert reasons_of(run) == reasons


def test_a_plans_sure_batch_leaves_room_for_a_larger_context(tmp_path):
    (tmp_path / "train.py").write_text(STEPS.format(""))
    finished = tfmem_command("plan", SMALL, "--strict", "train.py", "{batch}", cwd=tmp_path)
    assert finished.returncode == 0
    [saved_plan] = tmp_path.glob("tfmem_captures/plan-*/plan.json")
    [row] = json.loads(saved_plan.read_text())["plans"]
    assert (row["verdict"], reasons_of(row)) == ("unknown", ["context_size"])
    left = [row["pool_bytes"] - row[name] * 4 * MIB for name in ("max_batch", "sure_batch")]
    assert left[0] < 0.03 * 4096 * MIB < left[1] < 0.1 * 4096 * MIB
    assert f"a batch of {row['sure_batch']} is sure to fit" in flowing(finished.stdout)


def test_which_card_to_rent(tmp_path):
    (tmp_path / "train.py").write_text(STEPS.format(""))
    line = ("--card=t4,gtx-1650,l4", "--batch_size=1000", "train.py", "{batch}")
    finished = tfmem_command("plan", *line, cwd=tmp_path)
    lines = assert_one_screen(finished.stdout)
    assert finished.returncode == 0
    assert "The smallest of these cards that fits train.py at a batch of 1,000 is t4" in lines[0]
    [saved_plan] = tmp_path.glob("tfmem_captures/plan-*/plan.json")
    rows = {row["card"]: row for row in json.loads(saved_plan.read_text())["plans"]}
    for card, verdict in (("gtx-1650", "does not fit"), ("t4", "fits"), ("l4", "fits")):
        need, pool = rows[card]["at_batch"]["needed_bytes"], rows[card]["pool_bytes"]
        assert need == pytest.approx(4000 * MIB, rel=0.03)
        cells = f"{need / GIB:.1f} GiB {(pool - need) / GIB:.1f} GiB {rows[card]['max_batch']:,}"
        assert f"{card} {verdict} {cells}" in flowing(finished.stdout)


CATCHES = """
import sys
import keras
try:
    keras.ops.convert_to_numpy(keras.ops.ones([int(sys.argv[1]), 2**20])[0])
except Exception:
    keras.ops.ones([8])
"""


@pytest.mark.parametrize("backend", ["tensorflow", "jax"])
def test_running_out_of_memory_and_going_on_does_not_fit(request, run_source, tmp_path, backend):
    env = request.getfixturevalue("with_jax") if backend == "jax" else {}
    line = ("--json", SMALL, f"--backend={backend}", "train.py")
    [run] = json_of(run_source(CATCHES, *line, "2000", env=env), status=3)["runs"]
    assert (run["verdict"], reasons_of(run)) == ("does_not_fit", ["out_of_memory"])
    assert "went on" in run["verdict_reasons"][0]["text"]
    assert run["devices"][0]["needed"]["peak_bytes"] >= 2000 * 4 * MIB
    assert not tfmem.load(run["capture_dir"]).fits
    if backend == "tensorflow":
        [row] = json_of(tfmem_command("plan", *line, "{batch}", cwd=tmp_path))["plans"]
        assert row["max_batch"] == pytest.approx(row["pool_bytes"] / (4 * MIB), rel=0.06)


@pytest.mark.parametrize(
    ("code", "status", "quoted"),
    [
        ("{}['no such key']", 1, "KeyError: 'no such key'"),
        ("sys.exit('No data in /data.')", 1, "SystemExit: No data in /data."),
        ("tf.ones([2, 3]) @ tf.ones([2, 3])", 1, "InvalidArgumentError: Matrix size-incompatible"),
        ("tf.function(lambda n: tf.reshape(weight, [n]))(tf.constant(7))", 1, "Input to reshape"),
        ("tf.keras.layers.Dense(1)(tf.ones([3]))", 1, "is incompatible with the layer"),
    ],
)
def test_a_scripts_error_opens_the_report_and_passes_no_gate(
    run_source, in_process, code, status, quoted
):
    [run] = json_of(run_source(STEPS.format(code), "--json", "train.py", "1"), status)["runs"]
    assert (run["verdict"], reasons_of(run)) == ("unknown", ["script_failed"])
    opening = str(tfmem.load(folder := run["capture_dir"])).splitlines()[:7]
    assert quoted in flowing(" ".join(opening))
    assert "at train.py, line 7" in flowing(" ".join(opening))
    assert f"  {code}" in opening
    assert "--device=cpu" not in run["verdict_reasons"][0]["text"]

    status, _, error = in_process("report", folder, "--fail_above=9GiB")
    assert (status, "may peak above" in error) == (4, True)
    assert in_process("report", folder, "--fail_growth=5%", f"--baseline={FORMAT_1}")[0] == 4
    status, _, error = in_process("report", FORMAT_1, "--fail_growth=5%", f"--baseline={folder}")
    assert_refused(status, error, "baseline's peak is unknown")


FORMAT_1 = ROOT / "tests/captures/format-1-diagnose-train.json"


@pytest.mark.parametrize(
    ("code", "missed"),
    [
        ("import threading; threading.Thread(target=lambda: 1 / 0).start()", "ZeroDivisionError"),
        (
            "try: tf.function(lambda n: tf.reshape(weight, [n]))(tf.constant(7))\nexcept: pass",
            "where an op failed",
        ),
    ],
    ids=["in a thread", "in a step"],
)
def test_an_error_that_the_script_outlives_leaves_it_unknown(run_source, code, missed):
    [run] = json_of(run_source(STEPS.format(code), "--json", "train.py", "1"))["runs"]
    assert (run["verdict"], reasons_of(run)) == ("unknown", ["not_reached"])
    assert missed in run["verdict_reasons"][0]["text"]


def of_script(mib=1000, **facts):
    script = ScriptFacts(command=["train.py"], **{"ending": "finished", **facts})
    return replace(made_up(tensor("activations", mib)), workload=None, script=script)


def of_conv_net(mib, **spread):
    device = {"peak_range": PeakRange(low=mib * MIB, high=None, **spread)}
    return made_up(tensor("activations", mib), device=device, step_compiled=True)


SHORTENED = [ScriptPhase(kind="fit", where="train.py, line 9", shortened=True)]
LITTERS = of_script(garbage=Garbage("train.py, line 9", MIB, 700)).script
GROWS = [Leak("device", MIB)]


@pytest.mark.parametrize(
    ("capture", "reasons"),
    [
        (of_script(phases=SHORTENED), []),
        (of_script(ending="interrupted"), ["ended_early"]),
        (of_script(ending="killed"), ["ended_early"]),
        (of_script(ending="error", error=ScriptError("KeyError")), ["script_failed"]),
        (of_script(ending="steps", steps_asked=5, not_reached=["the rest"]), ["steps_asked"]),
        (of_script(ending="steps", not_reached=["the rest"]), ["not_reached"]),
        (of_script(unmeasured_processes=2), ["unmeasured_process"]),
        (of_script(tensorflow_is_greedy=True), ["tensorflow_takes_card"]),
        (of_script(phases=[ScriptPhase(kind="fit", batches_seen=9)]), ["batches_unseen"]),
        (of_script(leaks=GROWS), []),
        (of_script(leaks=GROWS, phases=SHORTENED), ["memory_grows"]),
        (of_script(7000, calls_at_once=2), []),
        (of_script(8000, calls_at_once=2), ["threads_overlap"]),
        (replace(of_script(), script=LITTERS), []),
        (of_script(garbage=Garbage("train.py, line 9", 32 * MIB, 700)), ["uncollected"]),
        (replace(of_conv_net(5000), script=LITTERS), ["xla_scratch"]),
        (of_conv_net(4000), []),
        (of_conv_net(5000), ["xla_scratch"]),
        (of_conv_net(13_000, largest_convolution=100 * MIB), []),
        (of_conv_net(14_000, largest_convolution=100 * MIB), ["xla_scratch"]),
        (of_conv_net(14_000, most_needed=15 * GIB), []),
        (of_conv_net(1000, most_needed=16 * GIB), ["xla_scratch"]),
        (made_up(tensor("activations", 5000), device={"swaps_to_host": True}), ["swaps_to_host"]),
        (made_up(failed_hooks=[FailedHook("fit", "KeyError")]), ["hook_failed"]),
        (made_up(device={"kind": "cpu"}), []),
        (made_up(device={"kind": "cpu"}, asked_card="t4"), ["other_device"]),
        (replace(made_up(), workload=None), ["foreign_trace"]),
    ],
)
def test_fits_has_to_be_earned(capture, reasons):
    verdict = verdict_of(capture)
    assert [reason.id for reason in verdict.reasons] == reasons
    assert verdict.word == ("unknown" if reasons else "fits")
    assert all(reason.advice for reason in verdict.reasons)


def test_a_gate_holds_the_steps_that_the_user_chose_to_measure(in_process, tmp_path):
    capture = of_script(ending="steps", steps_asked=5, not_reached=["the rest"])
    assert in_process("report", saved(capture, tmp_path / "run"), "--fail_above=1GiB")[0] == 0


def test_of_several_runs_the_worst_verdict_stands(tmp_path):
    captures = [of_script(), of_script(ending="killed"), of_script(failed_allocations=3)]
    folders = [saved(each, tmp_path / str(number)) for number, each in enumerate(captures)]
    verdicts = [tfmem.load(*folders[:count]).verdict for count in (1, 2, 3)]
    assert verdicts == ["fits", "unknown", "does_not_fit"]


@pytest.mark.parametrize(
    ("name", "verdict"),
    [
        ("diagnose", "fits"),
        ("diagnose-train", "fits"),
        ("diagnose-oom", "does_not_fit"),
        ("run", "unknown"),
        ("run-leak", "unknown"),
        ("run-oom", "does_not_fit"),
    ],
)
def test_a_released_capture_has_a_verdict(name, verdict):
    report = tfmem.load(ROOT / f"tests/captures/format-1-{name}.json")
    assert report.verdict == verdict_in(first_sentence(report)) == verdict


@pytest.mark.parametrize("words", ["the whole step", "each replica's forward and backward pass"])
def test_a_compiled_step_is_known_in_a_capture_that_says_so_only_in_words(tmp_path, words):
    folder = saved(made_up(tensor("activations", 900), compiled=words), tmp_path / "old")
    assert tfmem.load(folder)._runs[0].capture.step_compiled
