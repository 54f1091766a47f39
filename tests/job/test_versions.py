"""Versions that tfmem is not made for, and a driver that is elsewhere or does not start."""

import json
import os
import shutil

import pytest
from support import ROOT, SCRIPTS, TINY_ALBERT, assert_refused, json_of, tfmem_command

from tfmem.job.versions import untested_tensorflow
from tfmem.simulator.libraries import DRIVER, SHIELD
from tfmem.version import __version__


@pytest.fixture
def transformers_5(tmp_path):
    """Variables under which the installed transformers gives its version as 5."""
    record = tmp_path / "site/transformers-5.0.0.dist-info"
    record.mkdir(parents=True)
    (record / "METADATA").write_text("Name: transformers\nVersion: 5.0.0\n")
    return {"PYTHONPATH": str(record.parent)}


def test_transformers_5_gets_the_fix(transformers_5, tmp_path):
    finished = tfmem_command("diagnose", *TINY_ALBERT, env=transformers_5, cwd=tmp_path)
    assert_refused(finished.returncode, finished.stderr, "5.0.0", "pip install 'transformers<5'")


@pytest.mark.slow
def test_run_does_not_need_transformers(transformers_5, tmp_path):
    line = ("run", "--json", "--steps=1", SCRIPTS / "eager_loop.py")
    [run] = json_of(tfmem_command(*line, env=transformers_5, cwd=tmp_path))["runs"]
    assert (run["outcome"], "transformers" in run["versions"]) == ("ok", False)


@pytest.mark.parametrize(
    ("version", "warned"), [("2.18.1", True), ("2.19.0", False), ("2.22.3", False), ("3.0", True)]
)
def test_an_untested_tensorflow_gets_a_warning(version, warned):
    assert (version in (untested_tensorflow(version) or "")) == warned


def test_a_driver_that_does_not_start_gives_way_to_the_cpu(in_process, monkeypatch, tmp_path):
    broken = tmp_path / "driver.so"
    broken.write_text("not a library")
    monkeypatch.setattr("tfmem.simulator.environment.DRIVER", broken)
    flags = ("--mode=load", "--json", "--nocache")
    status, out, error = in_process("diagnose", *TINY_ALBERT, *flags)
    assert (status, json.loads(out)["runs"][0]["devices"][0]["kind"]) == (0, "cpu")
    [line] = [line for line in error.splitlines() if "Using the CPU" in line]
    assert line.startswith("Cannot use the simulated card: ")


@pytest.mark.parametrize(
    ("backend", "dependency"),
    [("tensorflow", "gast"), ("jax", "jaxlib"), ("torch", "torchgen")],
)
def test_a_framework_that_cannot_be_imported_is_named(request, tmp_path, backend, dependency):
    (tmp_path / f"{dependency}.py").write_text("raise AttributeError('too new')")
    extra = {} if backend == "tensorflow" else request.getfixturevalue(f"with_{backend}")
    paths = os.pathsep.join([str(tmp_path), *extra.values()])
    line = ("--model=MobileNetV2", f"--backend={backend}", "--card=t4")
    finished = tfmem_command("diagnose", *line, env={"PYTHONPATH": paths}, cwd=tmp_path)
    assert_refused(finished.returncode, finished.stderr, f"-c 'import {backend}'")
    # TensorFlow swallows Keras's first try at PyTorch, whose error is then about the second.
    assert "too new" in finished.stderr or backend == "torch"
    assert ("Using the CPU" in finished.stderr) == (backend == "tensorflow")


def test_a_checkout_uses_the_libraries_of_its_installed_copy(tmp_path):
    """As after `pip install .`, where `python -m` imports the checkout all the same."""
    checkout, site = tmp_path / "checkout", tmp_path / "site"
    shutil.copytree(ROOT / "tfmem", checkout / "tfmem", ignore=shutil.ignore_patterns("*.so"))
    (site / "tfmem/simulator").mkdir(parents=True)
    for library in (DRIVER, SHIELD):
        shutil.copy(library, site / "tfmem/simulator")
    record = site / f"tfmem-{__version__}.dist-info"
    record.mkdir()
    (record / "METADATA").write_text(f"Name: tfmem\nVersion: {__version__}\n")
    (checkout / "train.py").write_text("import tensorflow, tfmem; tensorflow.ones(9); print(tfmem)")
    line = ("run", "--json", "--device=simulated", "train.py")
    finished = tfmem_command(*line, env={"PYTHONPATH": str(site)}, cwd=checkout)
    assert json_of(finished)["runs"][0]["devices"][0]["kind"] == "simulated"
    assert str(checkout / "tfmem") in finished.stderr
