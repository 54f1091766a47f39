"""Attribution of a model whose every tensor can be worked out by hand."""

from collections import Counter

import msgspec
import pytest

from tfmem.analysis.attribution import Context, attribute
from tfmem.job.protocol import PhaseReading, Variable
from tfmem.traces.xplane import Event, Span, Trace, find_traces, read_trace

BATCH, INPUT, HIDDEN, OUTPUT = 4096, 64, 2048, 512


def record_two_layers(folder):
    import numpy as np
    import tensorflow as tf
    import tf_keras

    from tfmem.job.requests import make_jobs
    from tfmem.worker.backends.tensorflow.backend import Backend
    from tfmem.worker.session import Session

    [job] = make_jobs("albert-base-v2", {"memory_policy": "greedy"})
    session = Session(msgspec.structs.replace(job, kind="simulated"), folder, Backend())
    session.start_trace()
    with session.phase("load"):
        first = tf_keras.layers.Dense(HIDDEN, "tanh", use_bias=False, name="first")
        second = tf_keras.layers.Dense(OUTPUT, use_bias=False, name="second")
        model = tf_keras.Sequential([tf_keras.Input([INPUT]), first, second])
    with session.phase("optimizer"):
        optimizer = tf_keras.optimizers.Adam()
        optimizer.build(model.trainable_variables)
    with session.phase("inputs"):
        batch = tf.constant(np.ones((BATCH, INPUT), np.float32))
        dropped = tf.zeros([BATCH, HIDDEN])
    session.stop_trace()
    del dropped  # no part of the trace has this free
    session.start_trace()

    @tf.function
    def step(batch):
        with tf.GradientTape() as tape:
            loss = tf.square(tf.reduce_sum(model(batch)))
        gradients = tape.gradient(loss, model.trainable_variables)
        optimizer.apply_gradients(list(zip(gradients, model.trainable_variables, strict=True)))

    with session.phase("training"):
        step(batch)
    session.stop_trace()
    return session.phases


@pytest.fixture(scope="module")
def found(on_card, tmp_path_factory):
    folder = tmp_path_factory.mktemp("by_hand")
    phases = on_card(record_two_layers, folder)
    trace = read_trace(*find_traces(folder))
    return attribute(trace, "GPU_0_bfc", Context(phases, only_update_compiled=True))


def test_each_category_is_what_the_arithmetic_says(found):
    """The peak comes when the second layer has both of its gradients."""
    sizes = Counter()
    for tensor in found.tensors:
        sizes[tensor.category] += tensor.requested_bytes
    weights = 4 * (INPUT * HIDDEN + HIDDEN * OUTPUT)
    expected = {
        "weights": weights,
        "optimizer": 2 * weights,
        "inputs": 4 * BATCH * INPUT,
        "activations": 4 * BATCH * HIDDEN,  # the first layer's output
        "gradients": 4 * HIDDEN * OUTPUT,  # the second layer's kernel's
        "temporaries": 4 * BATCH * (OUTPUT + HIDDEN),  # the gradients of both layers' outputs
        "unattributed": 0,
    }
    scalars_and_scratch = 2048
    assert {name: sizes[name] for name in expected} == pytest.approx(
        expected, abs=scalars_and_scratch
    )
    assert sum(tensor.bytes for tensor in found.tensors) == found.peak.live


def test_tensors_have_their_layer_and_shape(found):
    described = {(t.category, t.layer, t.shape, t.dtype) for t in found.tensors}
    assert ("activations", "first", (BATCH, HIDDEN), "float32") in described
    assert ("gradients", "second", (HIDDEN, OUTPUT), "float32") in described
    assert ("optimizer", "second", (HIDDEN, OUTPUT), "float32") in described


def test_the_timeline_reaches_the_peak(found):
    timeline = found.timeline
    totals = [sum(sizes) for sizes in zip(*timeline.live.values(), strict=True)]
    assert max(totals) == totals[timeline.events.index(timeline.peak_event)] == found.peak.live


def peak_across_a_gap(*steps):
    """Each step is an address, the bytes taken or freed there, and those live; None is the gap."""
    events = [
        Event(
            time, 0, step[1] > 0, step[0], abs(step[1]), 512, step[2], 0, None, "op", False, 0, ""
        )
        for time, step in enumerate(steps)
        if step
    ]
    trace = Trace(events={"bfc": events}, resumed_at={steps.index(None) + 1})
    return {each.op: each.bytes for each in attribute(trace, "bfc", Context()).tensors}


def test_a_tensor_that_was_replaced_between_two_parts_of_a_trace_stays_attributed():
    with_less_slack = (1, 768, 768), None, (2, 512, 1024)
    at_another_address = (1, 512, 512), None, (2, 512, 1024), (1, 512, 1536)
    assert peak_across_a_gap(*with_less_slack) == {"op": 1024}
    assert peak_across_a_gap(*at_another_address) == {"op": 1536}
    taken_for_a_larger = (1, 1024, 1024), None, (2, 256, 1280), (9, -512, 768), (3, 1024, 1792)
    assert peak_across_a_gap(*taken_for_a_larger) == {"op": 1792}


def test_the_parts_add_up_to_the_peak_though_a_moved_tensor_was_taken_for_a_smaller_one():
    after = (3, 256, 1536), (9, -1024, 512), (4, 4096, 4608)
    assert sum(peak_across_a_gap((2, 1024, 1024), (1, 256, 1280), None, *after).values()) == 4608


@pytest.mark.parametrize(
    ("steps", "lives"),
    [
        # With its slack, the later batch is nearer in size to the variable than to the earlier.
        (
            [(2, 2048, 2048), (3, 256, 256), (4, -3840, 2048), (5, 8192, 8192)],
            [6144, 8192, 4352, 12544],
        ),
        # Two batches have taken the place of one and its slack.
        (
            [(2, 4096, 2048), (3, 256, 256), (7, -2048, 2048), (8, -2048, 2048), (5, 8192, 8192)],
            [8192, 8448, 6400, 4352, 12544],
        ),
    ],
)
def test_a_batch_that_was_replaced_between_two_parts_is_not_taken_for_a_variable(steps, lives):
    steps, lives = [(1, 4096, 4096), *steps], [4096, *lives]
    events = [
        Event(time, 0, size > 0, address, abs(size), asked, live, 0, None, "", False, 0, "")
        for time, ((address, size, asked), live) in enumerate(zip(steps, lives, strict=True))
    ]
    trace = Trace(events={"bfc": events}, phases=[Span("setup", 0, 1)], resumed_at={2})
    slot = Variable("adam/kernel", "optimizer", (1024,), "float32", 4096, "GPU:0", None)
    found = attribute(trace, "bfc", Context([PhaseReading("setup", True, [0], [0], [slot], {})]))
    assert sum(each.bytes for each in found.tensors if each.category == "optimizer") == 4096
