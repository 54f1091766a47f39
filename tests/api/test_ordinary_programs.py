"""Programs drawn from Keras's and PyTorch's APIs end under `run` as they do under plain Python."""

import os
import re
import subprocess
import sys

import pytest
from support import ONE_OP_AT_A_TIME, ROOT, finding_ids, json_of, requested_peak, tfmem_command

from tfmem.device.cards import find_card
from tfmem.simulator.environment import simulated_environment

PROGRAMS = ROOT / "tests/programs"
GROUPS = ("inputs", "options", "callbacks", "models", "companions")
SIMULATED, CPU = "--card=t4", "--device=cpu"
MORE = [
    *(("tensorflow", group, [CPU]) for group in GROUPS if group != "models"),
    *(("tf_keras", group, [SIMULATED, CPU]) for group in ("callbacks", "models")),
    *(("tf_keras", group, [CPU]) for group in ("inputs", "options")),
    ("tf_keras", "inputs", [SIMULATED]),
    ("jax", "inputs", [SIMULATED]),
    *(("torch", group, [SIMULATED]) for group in ("inputs", "callbacks", "models")),
]
# PyTorch is installed without NVIDIA's libraries, so even on the CPU it needs the driver's.
WITH_TORCH = """
import os, runpy, sys
from tfmem.simulator.pytorch import load_with_its_import
load_with_its_import()
sys.argv, sys.path[0] = sys.argv[1:], os.path.dirname(sys.argv[1])
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def endings(output):
    return dict(re.findall(r"^ENDED (\w+) (.*)$", output, re.MULTILINE))


@pytest.mark.parametrize(
    ("kind", "group", "devices"),
    [
        ("tensorflow", "models", [SIMULATED, CPU]),
        *(("tensorflow", group, [SIMULATED]) for group in GROUPS if group != "models"),
        *(("jax", group, [SIMULATED]) for group in GROUPS if group != "inputs"),
        ("tf_keras", "options", [SIMULATED]),
        ("torch", "options", [SIMULATED]),
        ("torch", "pytorch", ["--card=l4"]),
        *(pytest.param(*each, marks=pytest.mark.slow) for each in MORE),
    ],
    ids=lambda value: value if isinstance(value, str) else "+".join(each[2:] for each in value),
)
def test_each_ends_the_same_way(request, tmp_path, kind, group, devices):
    extras = ["with_jax"] * (kind == "jax" or group == "companions")
    extras += ["companions"] * (group == "companions") + ["tables"] * (group == "inputs")
    extras += ["with_torch"] * (kind == "torch")
    paths = (request.getfixturevalue(each).get("PYTHONPATH") for each in extras)
    env = {
        "PYTHONPATH": os.pathsep.join(filter(None, paths)) or os.getenv("PYTHONPATH", ""),
        "KERAS_BACKEND": "tensorflow" if kind == "tf_keras" else kind,
        "TMPDIR": str(tmp_path),
        "no_proxy": "127.0.0.1",
    }
    line = [str(PROGRAMS / "table.py"), "tf_keras" if kind == "tf_keras" else "keras", group]
    line = [str(PROGRAMS / "pytorch.py")] if group == "pytorch" else line
    with simulated_environment(find_card("t4"), count=0) as no_card:
        start, base = (["-c", WITH_TORCH], no_card) if kind == "torch" else ([], os.environ)
        plain = subprocess.run(
            [sys.executable, *start, *line],
            env=base | env,
            capture_output=True,
            text=True,
            check=True,
        )
    expected = endings(plain.stdout)
    assert expected
    assert {name: end for name, end in expected.items() if "raised" in end} == {}, plain.stderr
    for device in devices:
        finished = tfmem_command("run", "--json", device, *line, env=env, cwd=tmp_path)
        [result] = json_of(finished)["runs"]
        assert endings(finished.stderr) == expected, device
        assert (result["verdict"], result["verdict_reasons"]) == ("fits", []), device
        is_shortened = any(phase["shortened"] for phase in result["script"]["phases"])
        assert is_shortened == (device != CPU)


def stock_callbacks():
    import keras

    return [name for name in dir(keras.callbacks) if name[0].isupper()]


def test_the_table_has_every_callback_that_keras_has(on_card):
    source = "".join(path.read_text() for path in PROGRAMS.glob("*.py"))
    unused = [name for name in on_card(stock_callbacks, count=0) if f".{name}" not in source]
    assert unused == []


@pytest.mark.slow
@pytest.mark.parametrize("group", GROUPS[:-1])
def test_the_physical_path_gives_the_simulated_peak_on_the_stand_in(tmp_path, group):
    """Both run every step, with one op at a time, so that nothing but the path differs."""
    flags = ("--json", "--memory_policy=greedy", "--steps=1000000")
    line, env = (
        (PROGRAMS / "table.py", "keras", group),
        ONE_OP_AT_A_TIME | {"no_proxy": "127.0.0.1"},
    )
    simulated = tfmem_command("run", *flags, SIMULATED, *line, env=env, cwd=tmp_path)
    with simulated_environment(find_card("t4")) as variables:
        env = variables | env | {"CUDA_VISIBLE_DEVICES": "0", "TMPDIR": str(tmp_path)}
        physical = tfmem_command("run", *flags, "--device=gpu", *line, env=env, cwd=tmp_path)
    [one], [other] = (json_of(each)["runs"] for each in (simulated, physical))
    assert other["devices"][0]["kind"] == "gpu"
    assert requested_peak(other) == pytest.approx(requested_peak(one), rel=0.02)
    assert "autotuning" not in finding_ids(other)
