"""The range of a real card's peak: with NVIDIA's cuDNN, without it, and where it has no part."""

import ctypes
import os

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import (
    BLOCKS_PLAN,
    SCRIPTS,
    details_of,
    finding_ids,
    first_sentence,
    json_of,
    tfmem_command,
)

import tfmem
from tfmem.analysis.autotuning import without_trials
from tfmem.device.cards import CATALOGUE, find_card
from tfmem.simulator.engines import ask_workspaces, find_cudnn
from tfmem.simulator.environment import driver, simulated_environment
from tfmem.traces.xplane import Event
from tfmem.units import MIB

NET, SMALL = SCRIPTS / "wide_images.py", "--card=4096MiB@7.5"
ONE_CONVOLUTION = """
    import tensorflow as tf
    convolve = tf.function(lambda x, w: tf.nn.conv2d(x, w, 1, "SAME", "NCHW"), jit_compile={})
    convolve(tf.ones([64, 32, 128, 128]), tf.ones([3, 3, 32, 32]))
"""


@pytest.fixture
def _cudnn():
    if find_cudnn() is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("the extra [cudnn] is not installed")


def text_of(run):
    return details_of(run)


def filter_gradients_graph():
    import tensorflow as tf

    graphs = []
    listener = ctypes.CFUNCTYPE(None, ctypes.c_char_p)(graphs.append)
    driver().tfmemOnConvolution(listener)
    x, change = tf.ones([256, 32, 13, 13]), tf.ones([256, 64, 11, 11])
    tf.compat.v1.nn.conv2d_backprop_filter(
        x, [3, 3, 32, 64], change, [1, 1, 1, 1], "VALID", data_format="NCHW"
    )
    return graphs[0].decode()


@pytest.mark.usefixtures("_cudnn")
def test_cudnn_answers_for_every_card_and_offers_what_a_real_t4_took(on_card):
    graph, offered = on_card(filter_gradients_graph, card="t4"), {}
    for name, card in CATALOGUE.items():
        with simulated_environment(card) as variables:
            [offered[name]] = ask_workspaces([graph], card, variables)[1]
    assert all(len(sizes) > 1 for sizes in offered.values())
    assert 64_552_960 in offered["t4"]  # its source is in benchmarks/accuracy/workspaces.csv


def the_same_through_the_older_api():
    """As XLA asks for it in TensorFlow 2.19."""
    graphs, library = [], driver()
    listener = ctypes.CFUNCTYPE(None, ctypes.c_char_p)(graphs.append)
    library.tfmemOnConvolution(listener)

    def described(kind, *settings):
        made = ctypes.c_void_p()
        getattr(library, f"cudnnCreate{kind}Descriptor")(ctypes.byref(made))
        values = [(ctypes.c_int * len(s))(*s) if isinstance(s, list) else s for s in settings]
        assert getattr(library, f"cudnnSet{kind}NdDescriptor")(made, *values) == 0
        return made

    x = described("Tensor", 0, 4, [256, 32, 13, 13], [5408, 169, 13, 1])
    change = described("Tensor", 0, 4, [256, 64, 11, 11], [7744, 121, 11, 1])
    weights = described("Filter", 0, 0, 4, [64, 32, 3, 3])
    window = described("Convolution", 2, [0, 0], [1, 1], [1, 1], 1, 0)
    library.cudnnConvolutionBackwardFilter(0, 0, x, 0, change, 0, window, 0, 0, 0, 0, weights, 0)
    return graphs[0].decode()


@pytest.mark.usefixtures("_cudnn")
def test_a_convolution_through_the_older_api_is_offered_the_same_workspaces(on_card):
    graphs = [on_card(each) for each in (filter_gradients_graph, the_same_through_the_older_api)]
    with simulated_environment(find_card("t4")) as variables:
        newer, older = ask_workspaces(graphs, find_card("t4"), variables)[1]
    assert older == newer


# cuDNN 9.29's workspace and reserve. A key has the cell (2 is an LSTM, 3 a GRU), units, inputs,
# steps, batch, whether it trains, the type (0 is float32, 2 float16) and whether it is padded.
RECURRENT_SPACES = {
    (2, 64, 64, 100, 32, 1, 0, 0): (11_845_888, 4_096_256),
    (3, 64, 64, 100, 32, 1, 0, 0): (10_969_344, 4_915_456),
    (2, 256, 8, 1000, 64, 0, 0, 0): (76_972_288, 0),
    (2, 256, 8, 1000, 64, 1, 0, 0): (140_738_816, 327_680_256),
    (3, 128, 1024, 300, 32, 1, 2, 1): (75_670_016, 14_745_856),
    (2, 512, 256, 50, 128, 0, 2, 1): (48_891_136, 0),
}


def recurrent_spaces():
    found, library = [], driver()
    for cell, units, inputs, steps, batch, trains, kind, padded in RECURRENT_SPACES:
        rnn, data, sizes = ctypes.c_void_p(), ctypes.c_void_p(), (ctypes.c_size_t * 2)()
        library.cudnnCreateRNNDescriptor(ctypes.byref(rnn))
        library.cudnnCreateRNNDataDescriptor(ctypes.byref(data))
        settings = (0, cell, 2, 0, 0, kind, 0, 0, inputs, units, units, 1, None, padded)
        library.cudnnSetRNNDescriptor_v8(rnn, *settings)
        library.cudnnSetRNNDataDescriptor(data, kind, 0, steps, batch)
        library.cudnnGetRNNTempSpaceSizes(None, rnn, trains, data, sizes, ctypes.byref(sizes, 8))
        found.append(tuple(sizes))
    return found


def test_a_recurrent_layers_spaces_are_those_of_cudnn_9(on_card):
    for found, real in zip(on_card(recurrent_spaces), RECURRENT_SPACES.values(), strict=True):
        assert found == pytest.approx(real, rel=0.01)


@pytest.mark.usefixtures("_cudnn")
def test_without_xla_scratch_widens_the_range_and_never_the_need(once):
    [result] = once("run", SMALL, NET, "noxla", "96")["runs"]
    [device] = result["devices"]
    low, high = device["peak_range_bytes"]
    assert low == device["peak_bytes"] == pytest.approx(device["steady_peak_bytes"], rel=0.1)
    assert 1.1 * low < high <= device["greedy_pool_bytes"]
    assert device["peak"]["gradients"] < MIB
    assert "autotuning" in finding_ids(result)
    assert not device["may_not_fit"]


@pytest.mark.usefixtures("_cudnn")
@pytest.mark.parametrize(
    ("plan", "status"),
    [(BLOCKS_PLAN, 3), pytest.param((SMALL, NET, "xla", "{batch}"), 0, marks=pytest.mark.slow)],
)
def test_under_xla_the_sure_batch_fits_and_the_possible_one_may_not(once, plan, status):
    [row] = once("plan", *plan, status=status)["plans"]
    script = [word for word in plan if not str(word).startswith(("--", "{"))]
    assert 0 < row["recommended_batch"] <= row["sure_batch"] <= row["max_batch"]
    assert row["recommended_batch"] < int(0.9 * row["max_batch"])  # so scratch has lowered it
    sure = dict.fromkeys((row["sure_batch"], row["recommended_batch"]), False)
    for batch, doubtful in ({row["max_batch"]: True} | sure).items():
        [result] = once("run", SMALL, "--memory_policy=greedy", *script, str(batch))["runs"]
        assert result["devices"][0]["may_not_fit"] == doubtful
        assert ("may not fit" in first_sentence(tfmem.load(result["capture_dir"]))) == doubtful


@pytest.mark.parametrize(
    ("library", "said"), [(None, "is not installed"), (b"not a library", "cannot drive")]
)
def test_without_a_cudnn_to_ask_the_upper_end_is_unknown(run_source, tmp_path, library, said):
    if library:
        (tmp_path / "libcudnn_graph.so.9").write_bytes(library)
    finished = run_source(ONE_CONVOLUTION.format(True), env={"TFMEM_CUDNN_DIR": str(tmp_path)})
    [result] = json_of(finished)["runs"]
    assert result["devices"][0]["peak_range_bytes"] == [result["devices"][0]["peak_bytes"], None]
    for words in ("The upper end is unknown", said, "[cudnn]", "Under XLA that scratch must fit"):
        assert words in text_of(result)


def test_xlas_trial_of_a_product_copies_its_operands(run_source):
    source = """
        import tensorflow as tf
        tf.function(tf.matmul, jit_compile=True)(tf.ones([64, 8192]), tf.ones([8192, 8192]))
    """
    [device] = json_of(run_source(source))["runs"][0]["devices"]
    low, high = device["peak_range_bytes"]
    assert 256 * MIB < high - low < 400 * MIB


def test_a_step_that_fits_only_if_triton_beats_cublas_may_not_fit(run_source, with_jax):
    source = """
        import jax, jax.numpy as jnp

        def loss(weights, x, y):
            for each in weights:
                x = x.astype("bfloat16") @ each.astype("bfloat16")
            scores = jax.nn.log_softmax(x.astype("float32"))
            return -jnp.take_along_axis(scores, y, 1).mean()

        kept = jnp.ones([1024, 2**18])
        weights = [jnp.ones([64, 64]), jnp.ones([64, 50257])]
        jax.jit(jax.grad(loss))(weights, jnp.ones([4096, 64]), jnp.ones([4096, 1], "int32"))
    """

    def device(*flags, triton="true"):
        env = with_jax | {"XLA_FLAGS": f"--xla_gpu_enable_triton_gemm={triton}"}
        finished = run_source(source, "--json", "--card=l4", *flags, "train.py", env=env)
        return json_of(finished)["runs"][0]["devices"][0]

    with_cublas = device(triton="false")["peak_bytes"]
    with_triton = device(f"--memory_limit={with_cublas - 4 * MIB}B")
    assert with_triton["peak_bytes"] + 300 * MIB < with_cublas
    assert with_triton["may_not_fit"]


def test_a_transformer_has_a_narrow_range_and_no_word_of_cudnn(tiny):
    [device] = tiny["devices"]
    low, high = device["peak_range_bytes"]
    assert device["steady_peak_bytes"] <= low == device["peak_bytes"] < high <= 1.05 * low
    assert "cuDNN" not in text_of(tiny)
    assert "autotuning" not in finding_ids(tiny)


def test_on_a_physical_card_trials_are_not_the_need_and_a_trace_has_its_lifetime_peak(run_source):
    """The stand-in driver is the physical card here, with one engine that wants 1 GiB."""
    with simulated_environment(find_card("t4")) as variables:
        variables |= {"CUDA_VISIBLE_DEVICES": "0", "TF_DISABLE_RZ_CHECK": "0"}
        variables["TFMEM_SIM_WORKSPACE_BYTES"] = str(1024 * MIB)
        line = ("--json", "--device=gpu", "train.py")
        apart = "    [tf.ones([rows, 256, 256]) for rows in (64, 128)]"  # as if by red zones
        finished = run_source(ONE_CONVOLUTION.format(False) + apart, *line, env=variables)
    [result] = json_of(finished)["runs"]
    low, high = result["devices"][0]["peak_range_bytes"]
    assert low == result["devices"][0]["peak_bytes"] == pytest.approx((256 + 1024) * MIB, rel=0.01)
    assert high == pytest.approx(low + (128 + 32) * MIB, rel=0.01)
    assert "autotuning" in finding_ids(result)
    [foreign] = json_of(tfmem_command("report", "--json", result["profile_dir"]))["runs"]
    assert foreign["devices"][0]["lifetime_peak_bytes"] == high


@given(st.lists(st.tuples(st.sampled_from(["tensor", "trial", "bare"]), st.integers(1, 4))))
def test_only_trials_are_taken_out_whatever_the_sizes(ops):
    """Each op's result is kept. A bare buffer that outlives its op is no trial."""
    events, expected = [], []

    def add(into, op, address, mib, dtype=0):
        live, size = (into[-1].live if into else 0) + mib * MIB, abs(mib) * MIB
        into.append(Event(0, 0, mib > 0, address, size, size, live, 0, None, op, False, dtype, ""))

    for place, (kind, size) in enumerate(ops):
        for into in (events, expected):
            add(into, kind, 2 * place, 16 * size, dtype=1)
            if kind == "bare":
                add(into, kind, 2 * place + 1, 16 * size + 16)
        for sign in (1, -1) if kind == "trial" else ():
            add(events, kind, 2 * place + 1, sign * (16 * size + 16))
    kept, peak = without_trials(events)
    assert kept == expected
    assert (peak is not None) == any(kind == "trial" for kind, _ in ops)
