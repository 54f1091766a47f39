"""A plan answers only for a batch that its trials really trained on."""

import pytest
from support import assert_refused, flowing, json_of, tfmem_command

from tfmem.capture.scripts import ScriptFacts, ScriptPhase, Training
from tfmem.errors import UsageError
from tfmem.job.source import Script
from tfmem.planning.varied_batches import VariedBatches

MODEL = """
import keras, numpy as np, tensorflow as tf
model = keras.Sequential([keras.Input([8]), keras.layers.Dense(1)])
model.compile("sgd", "mse", jit_compile=False)
batch = np.zeros((64, 8), "float32"), np.zeros((64, 1), "float32")
varied = tf.data.Dataset.from_tensor_slices(batch).repeat(4).batch(16)
"""
OWN_BATCHES = """
class Batches(keras.utils.PyDataset):
    def __len__(self):
        return 2
    def __getitem__(self, index):
        return batch

def step(x, y):
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(model(x) - y)
    model.optimizer.apply(tape.gradient(loss, model.trainable_weights))

model.fit(Batches(), validation_data=varied, verbose=0)
model.fit((batch for _ in range(4)), steps_per_epoch=2, verbose=0)
model.fit(tf.data.Dataset.from_tensors(batch), verbose=0)
for _ in range(2):
    model.train_on_batch(*batch)
for _ in range(2):
    step(*batch)
for _ in range(2):
    tf.function(step)(*batch)
"""


def planned(folder, source):
    (folder / "train.py").write_text(MODEL + source)
    return tfmem_command("plan", "--json", "--card=4096MiB@7.5", "train.py", cwd=folder)


def test_a_script_that_makes_its_own_batches_is_refused(tmp_path):
    finished = planned(tmp_path, OWN_BATCHES)
    assert_refused(finished.returncode, finished.stderr, "fit at train.py, line 19", "{batch}")


def test_training_that_stays_the_same_beside_other_training_is_named(tmp_path):
    plan = json_of(planned(tmp_path, "model.train_on_batch(*batch)\nmodel.fit(varied, verbose=0)"))
    assert plan["plans"][0]["max_batch"] == 256
    [page] = tmp_path.glob("**/plan.md")
    assert "train.py, line 7 stayed as the script has it" in flowing(page.read_text())


def trial(sizes, training_peak, other_peak=1, samples=None):
    phases = [
        ScriptPhase(kind="fit", where="line 1", batch_sizes=set(sizes), peak_bytes=training_peak),
        ScriptPhase(kind="predict", where="line 2", peak_bytes=other_peak),
    ]
    return ScriptFacts(command=["train.py"], phases=phases, training=Training(samples=samples))


def check_of(small, *arguments, cards=1):
    check = VariedBatches(Script(command=["train.py", *arguments]), "train.py", cards)
    check.note(32, small)
    return check


@pytest.mark.parametrize(
    ("small", "large", "arguments"),
    [
        pytest.param(trial([64], 1000), trial([64], 1000, 9000), [], id="only prediction grows"),
        pytest.param(trial([64], 12288), trial([64], 14080, 19712), [], id="a batch in flight"),
        pytest.param(trial([], 1000), trial([], 1300, 9000), [], id="an iterator and a leftover"),
        pytest.param(trial([64], 1000), trial([64], 1010), ["{batch}"], id="an unused argument"),
    ],
)
def test_what_is_refused(small, large, arguments):
    with pytest.raises(UsageError, match="tried 32 as when it tried 512"):
        check_of(small, *arguments).note(512, large)


@pytest.mark.parametrize(
    ("small", "large"),
    [
        pytest.param(trial([32], 1000), trial([512], 1000), id="the weights are the peak"),
        pytest.param(trial([], 1000), trial([], 1000), id="the same with an iterator"),
        pytest.param(trial([10], 1000), trial([10], 9000), id="the first axis is not the batch"),
        pytest.param(trial([20], 1000), trial([20], 1000, samples=20), id="little data"),
    ],
)
def test_what_counts_as_varied(small, large):
    check = check_of(small)
    check.note(512, large)
    assert (check.unvaried(), check.batch_to_settle_it()) == ([], None)


def test_an_argument_may_be_meant_for_another_phase():
    check = check_of(trial([64], 1000), "{batch}")
    check.note(512, trial([64], 1000, 500))
    assert check.unvaried() == ["fit at line 1"]


@pytest.mark.parametrize(("cards", "another"), [(1, 16), (32, 64)])
def test_trials_that_are_close_together_call_for_another(cards, another):
    check = check_of(trial([64], 1000), cards=cards)
    check.note(33, trial([64], 1000))
    assert (check.unvaried(), check.batch_to_settle_it()) == ([], another)
