"""The CUDA libraries that the simulated card stands in for, and where it has to stop."""

import resource
from pathlib import Path

import pytest
from support import (
    SCRIPTS,
    TINY_ALBERT,
    assert_refused,
    details_of,
    flowing,
    json_of,
    tfmem_command,
)

import tfmem
from tfmem.units import GIB, format_size


def test_stock_ops_run_and_their_workspace_is_said_to_be_assumed(once):
    [result] = once("run", SCRIPTS / "stock_ops.py")["runs"]
    assert result["script"]["complete"]
    text = details_of(result)
    assert "The workspace of cuFFT, cuSOLVER and cuSPARSE is assumed" in text
    assert "guessed_workspace" not in [reason["id"] for reason in result["verdict_reasons"]]


def test_near_the_limit_a_guessed_workspace_leaves_the_verdict_unknown(run_source):
    source = """
        import tensorflow as tf
        tf.signal.fft(tf.zeros([2**14, 2**14], tf.complex64))
    """
    [result] = json_of(run_source(source, "--json", "--card=t4", "train.py"))["runs"]
    assert result["devices"][0]["peak_bytes"] == pytest.approx(6 * GIB, rel=0.001)
    assert result["verdict"] == "unknown"
    assert [reason["id"] for reason in result["verdict_reasons"]] == ["guessed_workspace"]
    [device] = result["devices"]
    assert device["peak_range_bytes"][1] == device["greedy_pool_bytes"]
    assert "(assumed, for the workspace of cuFFT" in details_of(result)


EIGH = {
    "torch": "import torch\ntorch.linalg.eigh(torch.rand(6144, 6144, device='cuda'))",
    "jax": "import jax\njax.jit(jax.numpy.linalg.eigh)(jax.numpy.ones((6144, 6144)))",
}


@pytest.mark.parametrize(("backend", "on_an_h200"), [("torch", 910189056), ("jax", 1060243200)])
def test_the_worst_case_allows_for_a_real_workspace(request, run_source, backend, on_an_h200):
    env = request.getfixturevalue(f"with_{backend}")
    [run] = json_of(run_source(EIGH[backend], "--json", "--card=h200", "train.py", env=env))["runs"]
    low, high = run["devices"][0]["peak_range_bytes"]
    assert low < on_an_h200 < high
    assert high - low == pytest.approx(7 * 6144**2 * 4, rel=0.01)
    report = flowing(str(tfmem.load(run["capture_dir"])))
    assert f"({format_size(high)} at worst, assumed)" in report
    assert "(assumed, for the workspace of cuFFT" in details_of(run)


def test_each_small_matrix_of_a_batch_has_a_workspace(run_source, with_torch):
    """On an H200 each asked for 364 KiB, which is 35 GiB for these."""
    source = "import torch\ntorch.linalg.eigh(torch.rand(100_000, 32, 32, device='cuda'))"
    finished = run_source(source, "--json", "--card=t4", "train.py", env=with_torch)
    [run] = json_of(finished, 3)["runs"]
    assert run["verdict"] == "does_not_fit"
    assert "an assumed workspace of 33.9 GiB" in flowing(str(tfmem.load(run["capture_dir"])))


def test_so_has_each_under_the_jacobi_method(run_source, with_jax):
    """https://github.com/cupy/cupy/issues/7261 gives 1,049 elements for each matrix of 4 x 4."""
    source = "import jax\njax.jit(jax.numpy.linalg.eigh)(jax.numpy.ones((500_000, 4, 4)))"
    [run] = json_of(run_source(source, "--json", "--card=t4", "train.py", env=with_jax))["runs"]
    assert run["devices"][0]["peak_bytes"] == pytest.approx(500_000 * 1049 * 4, rel=0.1)


def test_a_call_that_is_not_modelled_is_named_and_the_log_is_kept(run_source):
    source = """
        import ctypes
        import tensorflow as tf
        tf.zeros(2**20)
        ctypes.CDLL("libtensorflow_framework.so.2").cuGraphCreate(None, 0)
    """
    finished = run_source(source)
    assert_refused(
        finished.returncode, finished.stderr, "does not model cuGraphCreate", "--device=cpu"
    )
    assert "Created device" in Path(finished.stderr.split()[-1]).read_text()


def test_a_limit_of_the_hosts_is_not_the_cards_and_is_not_cached(tmp_path):
    def limit():
        resource.setrlimit(resource.RLIMIT_AS, (12 * GIB, 12 * GIB))

    line = ("diagnose", *TINY_ALBERT, "--json", "--memory_policy=greedy", "--mode=load")
    limited = tfmem_command(*line, cwd=tmp_path, preexec_fn=limit)
    assert_refused(limited.returncode, limited.stderr, "ulimit -v", "12.0 GiB")
    assert not json_of(tfmem_command(*line, cwd=tmp_path))["runs"][0]["cached"]


def test_a_tensor_too_large_for_the_host_is_not_the_card_running_out(run_source):
    source = """
        import tensorflow as tf
        with tf.device("CPU:0"):
            tf.zeros([2**25, 2**25])
    """
    finished = run_source(source, env={"TF_ENABLE_ONEDNN_OPTS": "0"})
    assert json_of(finished, status=1)["runs"][0]["outcome"] == "failed"
