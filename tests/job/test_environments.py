"""--python, in the environments that .ci/run and .ci/versions make, none of which has tfmem."""

import os
import sys
import venv

import pytest
from support import (
    ROOT,
    SCRIPTS,
    assert_refused,
    details_of,
    requested_peak,
    tfmem_command,
)

from tfmem.job.environments import installed
from tfmem.launch.launcher import _for_another_environment

NET = """
import keras, numpy as np
keras.mixed_precision.set_global_policy("mixed_float16")
x = images = keras.Input((32, 32, 3))
x = keras.layers.Reshape((-1, 64))(keras.layers.Conv2D(64, 3)(x))
x = keras.layers.MultiHeadAttention(2, 32)(x, x)
model = keras.Model(images, keras.layers.Dense(1)(keras.layers.Flatten()(x)))
model.compile("sgd", "mse")
model.fit(np.zeros((6400, 32, 32, 3), "float32"), np.zeros(6400), 64, epochs=50, verbose=0)
"""


def python_of(name):
    path = ROOT / ".venvs" / name / "bin/python"
    if not path.exists():
        is_due = os.environ.get("CI") and name != "colab"
        (pytest.fail if is_due else pytest.skip)(f"there is no environment .venvs/{name}")
    return str(path)


@pytest.fixture(scope="session")
def measure(once, shared_folder):
    (script := shared_folder / "attending_net.py").write_text(NET)

    def run(backend, *flags, env=None):
        env = (env or {}) | {"KERAS_BACKEND": backend}
        return once("run", "--card=l4", *flags, script, env=env)["runs"][0]

    return run


def test_an_environment_with_only_jax_gives_the_same_peak_as_tfmems_own(measure, with_jax):
    python = python_of("only-jax")
    assert [installed(each, python) for each in ("msgspec", "tensorflow", "psutil")] == [None] * 3
    there, here = measure("jax", f"--python={python}"), measure("jax", env=with_jax)
    assert (there["verdict"], there["verdict_reasons"]) == ("fits", [])
    for figure in ("peak_bytes", "peak_range_bytes", "peak"):
        assert there["devices"][0][figure] == here["devices"][0][figure]
    assert f"JAX {installed('jax', python)}" in details_of(there)


def test_the_stock_ops_of_jax_run_on_its_build_for_cuda_13(once):
    python = python_of("only-jax")
    assert installed("jax-cuda13-plugin", python)
    [run] = once("run", "--card=l4", f"--python={python}", SCRIPTS / "stock_jax_ops.py")["runs"]
    assert (run["verdict"], run["verdict_reasons"]) == ("fits", [])
    assert "cuFFT, cuSOLVER and cuSPARSE" in details_of(run)


@pytest.mark.parametrize(
    ("name", "backend"),
    [
        *(("everything", each) for each in ("tensorflow", "jax")),
        *(pytest.param("colab", each, marks=pytest.mark.slow) for each in ("tensorflow", "jax")),
    ],
)
def test_beside_nvidias_wheels_a_script_runs_on_that_environments_versions(measure, name, backend):
    python = python_of(name)
    assert installed("nvidia-cublas-cu12", python) and installed("nvidia-cudnn-cu12", python)
    run = measure(backend, f"--python={python}")
    assert (run["verdict"], run["verdict_reasons"]) == ("fits", [])
    assert requested_peak(run) > 64 * 900 * 64 * 2
    assert [run["versions"][each] for each in (backend, "keras")] == [
        installed(each, python) for each in (backend, "keras")
    ]


def environment_with(folder, **versions):
    """An environment whose packages are only listed."""
    venv.create(folder, symlinks=True)
    for name, version in versions.items():
        record = next(folder.glob("lib/*/site-packages")) / f"{name}-{version}.dist-info"
        record.mkdir()
        (record / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
    return folder


@pytest.mark.parametrize(
    ("versions", "words", "said"),
    [
        ({}, ["run", "train.py"], ["no TensorFlow", "-m pip install 'tensorflow>=2.19'"]),
        ({"tensorflow": "2.15.1"}, ["plan", "train.py"], ["TensorFlow 2.15.1", "2.19 or newer"]),
        ({"jax": "0.4.30"}, ["run", "train.py"], ["JAX 0.7 or newer", "0.4.30"]),
        ({"jax": "0.9.1"}, ["run", "train.py"], ["needs no GPU", "jax-cuda12-plugin==0.9.1"]),
        ({"jax": "0.9.1"}, ["diagnose", "--model=ResNet50"], ["no TensorFlow"]),
        ({"tensorflow": "2.20.0"}, ["run", "train.ipynb"], ["pip install ipython"]),
    ],
)
def test_what_an_environment_lacks_gets_the_fix(in_process, tmp_path, versions, words, said):
    (tmp_path / "train.py").write_text("import keras")
    (tmp_path / "train.ipynb").write_text('{"cells": [{"cell_type": "code", "source": "1"}]}')
    folder = environment_with(tmp_path / "my env", **versions)
    status, _, error = in_process(words[0], f"--python={folder}", *words[1:])
    assert_refused(status, error, *said)


@pytest.mark.parametrize(
    ("versions", "is_lent"),
    [
        ({}, True),
        ({"nvidia_cudnn_cu12": "9.10.2.21"}, True),
        ({"nvidia_cudnn_cu13": "9.13.0.50"}, True),
        ({"nvidia_cudnn_cu12": "9.19.0.56"}, False),
        ({"nvidia_cudnn_cu13": "9.19.0.56"}, False),
        ({"nvidia_cudnn_cu12": "9.10.2.21", "nvidia_cudnn_cu13": "9.19.0.56"}, True),
    ],
)
def test_cudnn_is_lent_only_where_none_can_be_asked(tmp_path, monkeypatch, versions, is_lent):
    (tmp_path / "libcudnn_graph.so.9").touch()
    monkeypatch.setenv("TFMEM_CUDNN_DIR", str(tmp_path))
    python = environment_with(tmp_path / "env", **versions) / "bin/python"
    assert ("TFMEM_CUDNN_DIR" in _for_another_environment(str(python))) == is_lent


def test_beside_tensorflow_an_import_of_jax_does_not_call_for_its_plugin(tmp_path):
    folder = environment_with(tmp_path / "env", tensorflow="2.20.0", jax="0.9.1")
    (tmp_path / "train.py").write_text("raise SystemExit('it ran')\nimport jax")
    finished = tfmem_command("run", f"--python={folder}", "train.py", cwd=tmp_path)
    assert "it ran" in finished.stderr


@pytest.mark.parametrize("path", ["missing", "train.py", ".", "/bin/true", "/bin/sh", ""])
def test_a_path_that_is_no_interpreter_is_refused(in_process, tmp_path, path):
    (tmp_path / "train.py").write_text("import keras")
    status, _, error = in_process("run", f"--python={path}", "train.py")
    assert_refused(status, error, "is not a Python interpreter")


@pytest.mark.parametrize(("place", "command"), [("beside", "run"), ("active", "plan")])
def test_a_failed_import_suggests_the_environment_at_hand(tmp_path, place, command):
    (tmp_path / "work").mkdir()
    (tmp_path / "work/train.py").write_text("import a_library_of_the_users")
    other = environment_with(tmp_path / ("work/.venv" if place == "beside" else "elsewhere"))
    env = {"VIRTUAL_ENV": str(other) if place == "active" else sys.prefix, "CONDA_PREFIX": ""}
    finished = tfmem_command(command, str(tmp_path / "work/train.py"), env=env, cwd=tmp_path)
    assert finished.returncode == 1
    assert f"--python={other}/bin/python" in finished.stderr.splitlines()[-1]
