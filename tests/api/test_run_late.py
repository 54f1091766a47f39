"""What comes late in a long loop is reached, and what never comes is not."""

import re
from collections import defaultdict

import pytest
from support import (
    SCRIPTS,
    details_of,
    finding_ids,
    first_sentence,
    json_of,
    requested_peak,
    slow,
    tfmem_command,
)

import tfmem
from benchmarks.shortening.comparison import compare
from benchmarks.shortening.grammar import generate
from tfmem.units import MIB

# What late_work.py prints when every one of its steps is run, with a real accuracy and clock.
CAME = {
    "loop_variable": ["123456"],
    "branches_without_an_if": ["11111", "22222", "33333", "44444"],
    "attribute_read_in_another_file": ["600000"],
    "entry_in_nested_loops": ["375", "200000"],
    "length_of_a_list_in_a_while": ["200000"],
    "update_every_fourth_step": ["119999"],
    "count_of_the_optimizer": ["69999"],
    "size_that_rises_at_each_turn": ["12"],
    "size_from_a_table": ["5"],
    "last_turn_of_a_branch": ["195999"],
    "result_that_improves_and_then_stops": ["improved", "299"],
    "clock": ["due"],
    "queue_that_levels_off": ["60"],
    "callbacks": ["333", "76", "999", "(100000, 1000)"],
}
TRAINING = """
import collections
import tensorflow as tf
weight, kept = tf.Variable(tf.ones([256, 1024])), []
@tf.function
def step(rows=1):
    with tf.GradientTape() as tape:
        outputs = tf.tile(weight, [rows, 1]) * 2
    weight.assign_sub(tape.gradient(outputs, weight))
    return outputs
"""
HURRIED = ("--json", "--timeout=90", "train.py")  # so that a loop that grows gets 1.5 s


@pytest.mark.parametrize("backend", ["tensorflow", "jax"])
def test_counters_run_over_their_whole_range(request, tmp_path, backend):
    env = request.getfixturevalue("with_jax") if backend == "jax" else {}
    line = ("run", "--json", "--card=t4", f"--backend={backend}", SCRIPTS / "late_work.py")
    finished, came = tfmem_command(*line, cwd=tmp_path, env=env), defaultdict(list)
    for name, count in re.findall(r"^CAME (\w+) (.*)$", finished.stderr, re.MULTILINE):
        came[name].append(count)
    [run] = json_of(finished)["runs"]
    assert came == CAME
    assert (run["verdict"], run["verdict_reasons"]) == ("fits", [])
    assert run["script"]["steps"] < 3000
    assert requested_peak(run) == pytest.approx(61 * MIB, rel=0.02)
    assert len(run["script"]["forced_branches"]) == 2
    assert "was taken once" in details_of(run)


def test_growth_is_carried_to_the_step_at_which_it_runs_out(run_source):
    source = f"{TRAINING}for _ in range(50_000): kept.append(step())"
    [run] = json_of(run_source(source, "--card=t4", *HURRIED), status=3)["runs"]
    [reason], [device] = run["verdict_reasons"], run["devices"]
    step = int(
        re.search(r"runs out at step ([\d,]+) of 50,000", reason["text"])[1].replace(",", "")
    )
    assert (run["verdict"], reason["id"]) == ("does_not_fit", "will_run_out")
    assert step == pytest.approx(device["greedy_pool_bytes"] / MIB, rel=0.01)
    assert finding_ids(run)[0] == "leak"
    assert "in `kept`" in run["findings"][0]["text"]
    assert "does not fit" in first_sentence(tfmem.load(run["capture_dir"]))


def test_a_leak_that_fills_the_pool_is_the_cause_and_no_smaller_batch_is_offered(run_source):
    source = f"{TRAINING}for _ in range(40): kept.append(step(1024))"
    [run] = json_of(run_source(source, "--json", "--card=t4", "train.py"), status=3)["runs"]
    text = details_of(run)
    assert "There is a leak: memory grows by 1.0 GiB at each step" in text
    assert (
        40 <= float(re.search(r"(?:By its end it would need|It needs) ([\d.]+) GiB", text)[1]) < 43
    )
    assert "tfmem plan" not in text


def test_growth_that_fits_is_in_the_peak_and_a_bounded_queue_is_not_carried(run_source):
    source = f"""{TRAINING}
for _ in range(90):
    for _ in range(100): kept.append(step())
kept = collections.deque(maxlen=8000)
for _ in range(10**6): kept.append(step())
kept = []
for _ in range(10**6): kept = [*kept, step()][-7000:]
kept = []
for index in range(12_000):
    outputs = step()
    if index >= 6000: kept.append(outputs)
kept = []
for _ in (each for each in range(30_000)): kept = [*kept, step()][-4000:]
"""
    [run] = json_of(run_source(source, "--card=t4", *HURRIED))["runs"]
    assert (run["verdict"], run["verdict_reasons"]) == ("fits", [])
    peaks = [each["peak_bytes"] for each in run["script"]["phases"] if each["steps"]]
    assert peaks == pytest.approx(
        [9000 * MIB, 8000 * MIB, 7000 * MIB, 6000 * MIB, 4000 * MIB], rel=0.02
    )


def test_growth_in_a_rare_branch_is_in_the_peak(run_source):
    """It is not hurried, as each of the 500 turns is run, and that can take over 1.5 s."""
    source = f"""{TRAINING}
for index in range(50_000):
    outputs = step()
    if index % 100 == 0: kept.append(step(10))
"""
    [run] = json_of(run_source(source, "--card=t4", "--json", "train.py"))["runs"]
    assert (run["verdict"], run["verdict_reasons"]) == ("fits", [])
    assert run["devices"][0]["peak_bytes"] == pytest.approx(5000 * MIB, rel=0.02)


def test_growth_with_no_end_in_sight_is_unknown(run_source):
    source = f"{TRAINING}while True: kept.append(step())"
    [run] = json_of(run_source(source, "--card=t4", *HURRIED))["runs"]
    assert [each["id"] for each in run["verdict_reasons"]] == ["memory_grows"]


@pytest.mark.parametrize(
    ("instead", "cost"), [("pass", "which cost it 300 steps"), ("step()", "and lost no step")]
)
def test_an_oom_that_is_caught_does_not_fit_and_its_cost_is_told(run_source, instead, cost):
    source = f"""{TRAINING}
for index in range(1000):
    try: step(200 if index >= 700 else 1)
    except tf.errors.ResourceExhaustedError: {instead}
"""
    line = ("--json", "--memory_limit=100MiB", "train.py")
    [run] = json_of(run_source(source, *line), status=3)["runs"]
    assert cost in run["verdict_reasons"][0]["text"]


@pytest.mark.parametrize(
    ("rows", "then"),
    [("size", "size = (1, 200)[index // 1500]"), ("1 + 199 * (index // 1500)", "pass")],
)
def test_data_with_no_length_is_made_as_it_would_be_at_its_end(run_source, rows, then):
    source = f"""{TRAINING}
import numpy as np
def batches():
    for _ in range(1600): yield np.ones({rows})
size, index = 1, 0
for batch in batches():
    step(len(batch))
    index += 1
    {then}
"""
    [run] = json_of(run_source(source))["runs"]
    assert (run["verdict"], run["script"]["steps"] < 400) == ("fits", True)
    assert requested_peak(run) > 200 * MIB


def test_a_failed_prediction_is_not_made_good_by_a_training_step(run_source):
    source = f"""{TRAINING}
sample = tf.function(lambda rows: tf.tile(weight, [rows, 1]))
for index in range(1000):
    try: index >= 700 and sample(200)
    except tf.errors.ResourceExhaustedError: pass
    step()
"""
    line = ("--json", "--memory_limit=100MiB", "train.py")
    [run] = json_of(run_source(source, *line), status=3)["runs"]
    assert "which cost it 300 steps" in run["verdict_reasons"][0]["text"]


def test_slight_growth_is_not_blamed_for_an_oom(run_source):
    source = f"""{TRAINING}
for _ in range(1000): kept.append(tf.reduce_sum(step(30)))
step(200)
"""
    line = ("--json", "--memory_limit=150MiB", "train.py")
    [run] = json_of(run_source(source, *line), status=3)["runs"]
    assert run["script"]["growth"]["bytes_each"] > 0
    assert run["verdict_reasons"][0]["text"] == "It ran out of memory."
    assert "leak" not in finding_ids(run)


@pytest.mark.parametrize("number", [6, *slow(12)])
def test_a_generated_script_gets_the_answer_of_a_run_of_every_step(
    with_jax, monkeypatch, tmp_path, number
):
    for name, value in with_jax.items():
        monkeypatch.setenv(name, value)
    assert compare(generate(0, number), tmp_path).result == "right"
