"""Fixtures. Starting TensorFlow is what takes the time, so they start it as seldom as they can."""

import hashlib
import importlib.metadata
import importlib.util
import multiprocessing
import os
import pickle
import shutil
import subprocess
import sys
import textwrap
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import forkserver
from pathlib import Path
from unittest import mock

import pytest
from filelock import FileLock
from hypothesis import settings
from support import SCRIPTS, TINY_ALBERT, json_of, tfmem_command

from tfmem.device.cards import DEFAULT_CARD, find_card
from tfmem.job.versions import release
from tfmem.simulator.environment import simulated_environment

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def shared_folder(tmp_path_factory, worker_id):
    """One folder for all of pytest's processes."""
    base = tmp_path_factory.getbasetemp()
    return base if worker_id == "master" else base.parent


@pytest.fixture(scope="session", autouse=True)
def _own_machine(shared_folder):
    """Keeps the tests off this machine's cards, and out of its user's cache."""
    variables = {"CUDA_VISIBLE_DEVICES": "-1", "TFMEM_CACHE_DIR": str(shared_folder / "cache")}
    variables["OPENBLAS_NUM_THREADS"] = "1"  # as its idle threads spin in every new process
    with mock.patch.dict(os.environ, variables | _compiled_kernels(shared_folder / "kernels")):
        yield


def _compiled_kernels(folder):
    """TensorFlow compiles a kernel for Keras's first random weight, which most runs then share."""
    variables = {"TF_JIT_CACHE_DIR": str(folder)}
    with FileLock(f"{folder}.lock"):
        if not folder.exists():
            folder.mkdir()
            with simulated_environment(find_card(DEFAULT_CARD)) as card:
                line = [sys.executable, "-c", "import keras; keras.layers.Dense(8).build([1, 8])"]
                subprocess.run(line, env=card | variables, check=True, capture_output=True)
    return variables


@pytest.fixture(scope="session")
def once(shared_folder):
    """Runs a measuring command, or recalls the run if any test has asked for the same."""

    def run(name, *flags, status=0, env=None):
        path = shared_folder / hashlib.sha256(repr((name, flags, env)).encode()).hexdigest()[:12]
        with FileLock(f"{path}.lock"):
            if not path.exists():
                output = f"--output_dir={shared_folder / 'captures'}"
                path.write_bytes(
                    pickle.dumps(tfmem_command(name, "--json", output, *flags, env=env))
                )
        return json_of(pickle.loads(path.read_bytes()), status)

    return run


@pytest.fixture(scope="session")
def diagnose(once):
    return lambda *flags, status=0: once("diagnose", *flags, status=status)["runs"][0]


def _variables_for(extra, module):
    """Finds an extra that is installed, or that .ci/run has put in a folder of its own."""
    folder = Path(sys.prefix, extra)
    if importlib.util.find_spec(module):
        return {}
    if not (folder / module).exists():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"[{extra}] is not installed")
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(folder), os.getenv("PYTHONPATH")]))}


@pytest.fixture(scope="session")
def hub():
    return _variables_for("hub", "keras_hub")


@pytest.fixture(scope="session")
def with_jax():
    return _variables_for("jax", "jax")


@pytest.fixture(scope="session")
def with_torch():
    return _variables_for("torch", "torch")


@pytest.fixture(scope="session")
def companions():
    return _variables_for("companions", "grain")


@pytest.fixture
def with_flax(with_jax, companions):
    paths = (each.get("PYTHONPATH") for each in (with_jax, companions))
    return {"PYTHONPATH": os.pathsep.join(filter(None, paths))}


@pytest.fixture(scope="session")
def tables():
    return _variables_for("tables", "pandas")


@pytest.fixture(scope="session")
def albert(diagnose):
    """The main job, at full size."""
    return diagnose("--model=albert-base-v2")


@pytest.fixture(scope="session")
def tiny(diagnose):
    return diagnose(*TINY_ALBERT)


@pytest.fixture(scope="session")
def blocks_under_xla(once):
    """A script that runs out of memory in a compiled step."""
    line = ("--card=4096MiB@7.5", SCRIPTS / "blocks.py", "keras", "xla", "900")
    return once("run", *line, status=3)["runs"][0]


@pytest.fixture
def in_process(capsys, tmp_path, monkeypatch):
    """Runs a command that needs no worker, and gives its status, stdout and stderr."""
    monkeypatch.chdir(tmp_path)

    def run(name, *arguments):
        with mock.patch("signal.signal"):
            status = importlib.import_module(f"tfmem.{name}").main(list(map(str, arguments)))
        return status, *capsys.readouterr()

    return run


@pytest.fixture
def run_source(tmp_path):
    """Runs `tfmem run` on some code, saved as train.py."""

    def run(source, *words, **options):
        (tmp_path / "train.py").write_text(textwrap.dedent(source))
        return tfmem_command("run", *(words or ["--json", "train.py"]), cwd=tmp_path, **options)

    return run


def _call_with(variables, function, arguments):
    os.environ.update(variables)
    return function(*arguments)


@pytest.fixture(scope="session")
def on_card(_own_machine):
    """Calls a module-level function in a new process that has a simulated card.

    The processes are forked from one that has imported TensorFlow and not yet started it.
    """
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tensorflow", "tf_keras", "keras", "tfmem"])

    def call(function, *arguments, card=DEFAULT_CARD, count=1, others_bytes=0, env=None):
        with simulated_environment(find_card(card), count, others_bytes=others_bytes) as variables:
            chosen = {name: value for name, value in variables.items() if "TFMEM_SIM" in name}
        with ProcessPoolExecutor(1, context) as process:
            return process.submit(_call_with, chosen | (env or {}), function, arguments).result(300)

    with simulated_environment(find_card(DEFAULT_CARD)) as variables:
        variables["TF_ENABLE_ONEDNN_OPTS"] = "0"  # its allocator waits 10 s before failing
        with mock.patch.dict(os.environ, variables, clear=True):
            forkserver.ensure_running()
        yield call


@pytest.fixture(scope="session")
def browser():
    from playwright.sync_api import sync_playwright

    names = [os.environ.get("CHROMIUM", "chromium"), "chromium-browser", "google-chrome"]
    path = next(filter(None, map(shutil.which, names)), None)
    if path is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Chromium is not on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


# What differs at the old end of the tested range, as BUILD.md lists it, by a part of a test's name.
_UNDER_TENSORFLOW_2_19 = {
    "two_cards_each": "it has NCCL built in",
    "each_of_two_cards": "it has NCCL built in",
    "--gpus=2]": "it has NCCL built in",
    "too_new_for_tensorflow": "its compiler does not stop at the b200",
    "with_its_line[batch_norm_unfused]": "fewer of a step's tensors are traced to their layer",
    "with_its_line[pool_kept]": "Keras 3.12 keeps a fitted model's tensors after clear_session",
    "raises_nothing[models_kept]": "Keras 3.12 keeps a fitted model's tensors after clear_session",
}
_BEFORE_KERAS_3_16 = {
    "with_its_line[xla_recompiles]": "the host memory of a compilation is not measured",
    "tracing_the_step_and_alike": "its step is still traced twice",
    "only_jax_gives_the_same_peak": "it holds one batch less than the other environment's Keras",
    "cheapest_set_is_confirmed": "its largest batch is sure too, so the page has no note on that",
}


def pytest_collection_modifyitems(items):
    tensorflow, keras = (release(importlib.metadata.version(n)) for n in ("tensorflow", "keras"))
    differences = _UNDER_TENSORFLOW_2_19 if tensorflow == (2, 19) else {}
    differences = differences | (_BEFORE_KERAS_3_16 if keras < (3, 16) else {})
    for item in items:
        for part, reason in differences.items():
            if part in item.name:
                item.add_marker(pytest.mark.xfail(reason=reason, strict=True))
