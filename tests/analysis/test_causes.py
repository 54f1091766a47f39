"""Each cause of a high peak is named at the top, and the fix that is given removes it."""

import pytest
from support import SCRIPTS, assert_one_screen, finding_ids, flowing, made_up, saved, slow, tensor

import tfmem
from tfmem.analysis import findings
from tfmem.analysis.cause_findings import RULES
from tfmem.capture.records import Failure, PeakRange
from tfmem.units import GIB, MIB
from tfmem.worker.script.padding import PaddingMeter

# By the script's name for each: its finding, words of that, and the most of the peak that is left.
CASES = {
    "run_functions_eagerly": ("eager_training", "run_functions_eagerly(False)", 0.5),
    "whole_in_a_function": ("oversized_call", "One call at causes.py, line", 0.1),
    "padded_data_set": ("padding", "sequence_length=64", 0.1),
    "batch_jacobian": ("vectorised_jacobian", "experimental_use_pfor=False", 0.1),
    "flatten": ("huge_weight", "GlobalAveragePooling", 0.1),
    "embedding": ("dense_gradient", "all 400,000", 0.7),
    "built_again": ("second_model", "holds 192 MiB", 0.6),
    "histograms": ("callback_host_memory", "histogram_freq=0", 1),
    "whole_data_set": ("oversized_call", "600 samples", 0.1),
    "jax random_layer": ("eager_training", "`RandomRotation`", 0.8),
    "run_eagerly": ("eager_training", "run_eagerly=False", 0.5),
    "no_function": ("eager_training", "@tf.function(jit_compile=True)", 0.5),
    "many_classes": ("huge_weight", "Dense(32, use_bias=False)", 0.1),
    "jax disable_jit": ("eager_training", "jax_disable_jit", 0.8),
    "jax whole_array": ("oversized_call", "batch_size=8", 0.1),
    "jax padded_array": ("padding", "the longest has 58", 0.1),
    "jax jacrev": ("vectorised_jacobian", "jax.lax.map", 0.1),
    "jax loaded_again": ("second_model", "load_weights", 0.6),
}


@pytest.mark.parametrize("case", [*list(CASES)[:10], *slow(*list(CASES)[10:])])
def test_a_cause_is_named_with_its_line_and_its_fix_works(once, with_jax, case):
    (name, words, share), line = CASES[case], (SCRIPTS / "causes.py", case.split()[-1])
    env = with_jax | {"KERAS_BACKEND": "jax"} if case.startswith("jax ") else None
    [before], [after] = (once("run", *line, *more, env=env)["runs"] for more in ([], ["repaired"]))
    assert {rule.__name__ for rule in RULES}.intersection(finding_ids(before)) == {name}
    top = flowing(" ".join(assert_one_screen(str(tfmem.load(before["capture_dir"])))[:15]))
    assert words in top
    assert "causes.py, line " in top.partition(" - ")[2]
    assert after["verdict"] == "fits"
    assert name not in finding_ids(after)
    assert after["devices"][0]["peak_bytes"] <= share * before["devices"][0]["peak_bytes"]


def test_a_step_that_jax_runs_op_by_op_says_so_and_has_activations(once, with_jax):
    line, env = (SCRIPTS / "causes.py", "random_layer"), with_jax | {"KERAS_BACKEND": "jax"}
    [before], [after] = (once("run", *line, *more, env=env)["runs"] for more in ([], ["repaired"]))
    assert (before["compiled"], after["compiled"]) == ("each op on its own", "the whole step")
    [device] = before["devices"]
    assert device["peak"]["activations"] > 0.8 * device["peak_bytes"]


@pytest.mark.parametrize(
    "case", ["random_layer_by_batch", "predicts_uncompiled", "beside_a_compiled_step"]
)
def test_the_same_holds_of_other_uncompiled_steps(once, with_jax, case):
    line, env = (SCRIPTS / "causes.py", case), {"KERAS_BACKEND": "jax"}
    [result] = once("run", *line, env=with_jax | env)["runs"]
    assert result["compiled"] == "each op on its own"
    assert ("eager_training" in finding_ids(result)) == (case != "predicts_uncompiled")
    [device] = result["devices"]
    assert device["peak"]["activations"] > 0.8 * device["peak_bytes"]


@pytest.mark.parametrize(
    ("case", "words"),
    [("trains_on_predictions", "the whole step"), ("no_step", "each op on its own")],
)
def test_what_jax_compiled_is_told_of_the_peak(once, with_jax, case, words):
    env = with_jax | {"KERAS_BACKEND": "jax"}
    [result] = once("run", SCRIPTS / "causes.py", case, env=env)["runs"]
    assert result["compiled"] == words
    assert "eager_training" not in finding_ids(result)


def padding_of(*batch):
    meter = PaddingMeter()
    meter.look_at(batch)
    return meter.found()


def test_padding_is_found_at_either_end_and_with_any_value():
    import numpy as np

    ids = np.where(np.arange(512) < np.array([[10], [40], [100]]), np.arange(2, 514), 1)
    for padded in (ids, ids[:, ::-1], {"ids": ids, "mask": ids > 1}, np.dstack([ids - 1.0] * 3)):
        found = padding_of(padded, np.zeros(3))
        assert (found.length, found.longest) == (512, 100)
        assert found.share == pytest.approx(1 - 150 / (3 * 512))
    one_hot, random = np.eye(512)[[30, 200, 400]], np.random.default_rng(0).random((3, 512))
    assert padding_of(one_hot) is padding_of(np.zeros((3, 512))) is None
    assert padding_of(random, ids).share < 0.01  # as only the inputs count


def out_of_memory(weights, activations, batch):
    parts = tensor("weights", weights * 1024), tensor("activations", activations * 1024)
    needed = made_up(*parts).devices[0]
    failure = Failure(phase="training", message="")
    rest = {"outcome": "out_of_memory", "failure": failure, "workload": {"batch_size": batch}}
    return made_up(tensor("weights", 1024), device={"needed": needed}, **rest)


@pytest.mark.parametrize(
    ("capture", "said", "offers_a_batch"),
    [
        (out_of_memory(4, 16, 32), "up to 16.0 GiB depends on the batch.", True),
        (out_of_memory(16, 1, 32), "so no smaller batch would fit", False),
        (out_of_memory(12, 16, 4), "so no smaller batch would fit", False),
        (out_of_memory(4, 16, 1), "The batch is 1 already", False),
    ],
)
def test_a_smaller_batch_is_offered_only_where_it_could_fit(
    tmp_path, capture, said, offers_a_batch
):
    text = flowing(str(tfmem.load(saved(capture, tmp_path / "run"))))
    assert said in text
    assert ("largest batch" in text) == offers_a_batch


@pytest.mark.parametrize(("live", "is_blamed"), [(9 * MIB, False), (320 * MIB, True)])
def test_an_earlier_peak_is_not_blamed_for_a_request_that_failed_later(tmp_path, live, is_blamed):
    """As on a physical card, where no second run finds what it needs."""
    failure = Failure(phase="training", message="", requested_bytes=78 * GIB, in_use_bytes=live)
    kernel = tensor("weights", 326, "dense/kernel", shape=(667_648, 128), dtype="float32")
    capture = made_up(kernel, outcome="out_of_memory", failure=failure)
    [finding] = (each for each in findings.find(capture) if each.id == "huge_weight")
    text = flowing(str(tfmem.load(saved(capture, tmp_path / "run"))))
    assert (finding.text in text) == is_blamed


def test_autotuning_that_is_lost_beside_the_context_is_not_raised():
    for trials, is_raised in ((64 * MIB, False), (GIB, True)):
        spread = PeakRange(low=MIB, high=trials, trials=trials, most_needed=MIB)
        found = findings.find(made_up(tensor("weights", 1), device={"peak_range": spread}))
        assert ("autotuning" in [each.id for each in found]) == is_raised
