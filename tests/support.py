"""Helpers that several test files share."""

import importlib
import importlib.metadata
import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path
from unittest import mock

import msgspec
import pytest

import tfmem
from tfmem.capture.records import Capture, Device, ModelFacts, Tensor
from tfmem.capture.store import write_capture
from tfmem.capture.workload import Workload
from tfmem.cli import arguments, command, flags
from tfmem.traces.xplane import find_traces, read_trace
from tfmem.units import GIB, MIB

ROOT = Path(__file__).parents[1]
SCRIPTS = ROOT / "tests/scripts"
ONE_OP_AT_A_TIME = {"TF_NUM_INTEROP_THREADS": "1"}  # which fixes their order, and so the peak
TINY = "num_hidden_layers=2,hidden_size=128,num_attention_heads=4,intermediate_size=512"
TINY_ALBERT = ("--model=albert-base-v2", f"--config_overrides={TINY},vocab_size=1000")
TABLE = (*TINY_ALBERT, "--card=4096MiB,t4", "--seq_length=64,128", "--buckets", "--ema")
_IS_OLDEST = importlib.metadata.version("tensorflow").startswith("2.19.")
ALBERT_NEEDS = "2.5 GiB" if _IS_OLDEST else "2.6 GiB"
MASKED_LM = (
    "--model=bert-base-uncased",
    f"--config_overrides={TINY},num_hidden_layers=1",
    "--task=masked_lm",
)
REMEDIED = (
    *MASKED_LM,
    "--card=4096MiB",
    "--batch_size=200",
    "--only_remedies=lighter_optimizer,masked_logits",
)
BLOCKS_PLAN = (
    *("--card=4096MiB@7.5", "--batch_size=900"),
    "--only_remedies=gradient_accumulation,mixed_precision",
    *(SCRIPTS / "blocks.py", "keras", "xla"),
)
_COMMANDS = ("diagnose", "plan", "run", "explain", "status", "report", "selfcheck")
COMMAND_LINE = re.compile(
    rf"(?:python -m tfmem\.|\btfmem )({'|'.join(_COMMANDS)})(?=[ `]|$)([^`#\n]*)", re.MULTILINE
)


def slow(*cases):
    return [pytest.param(case, marks=pytest.mark.slow) for case in cases]


def command_line(name, *words):
    return [sys.executable, "-m", f"tfmem.{name}", *map(str, words)]


def tfmem_command(name, *words, env=None, **options):
    return subprocess.run(
        command_line(name, *words),
        env={**os.environ, **(env or {})},
        capture_output=True,
        text=True,
        timeout=600,
        **options,
    )


def parsed(name, words):
    """The flags that a command reads from these words. An error is raised as it would be."""
    found = {}

    def parse_only(body, table, about, argv):
        values = flags.define(table)
        arguments.parse(values, argv)
        found.update({each: values[each].value for each in values if values[each].present})

    with mock.patch.object(command, "run_command", parse_only):
        importlib.import_module(f"tfmem.{name}").main(words)
    return found


def commands_in(text):
    return [(name, parsed(name, shlex.split(rest))) for name, rest in COMMAND_LINE.findall(text)]


def json_of(finished, status=0):
    assert finished.returncode == status, finished.stderr
    return json.loads(finished.stdout)


def flowing(text):
    """The text without the line breaks that wrapping put in."""
    return " ".join(text.split())


def details_of(run):
    return flowing(tfmem.load(run["capture_dir"]).details())


def assert_one_screen(text):
    """Returns its lines. A path or a command may be longer, as it has to stay whole."""
    lines = text.splitlines()
    assert len(lines) <= 30, text
    assert [line for line in lines if line[80:] and not re.search("/|^  tfmem ", line)] == []
    return lines


def first_sentence(report):
    return flowing(str(report)).partition(". ")[0]


def assert_refused(status, error, *words):
    """A refusal is a failing status and one line, which has these words."""
    assert status not in (0, 3)
    assert "Traceback" not in error
    [line] = [line for line in error.splitlines() if line.startswith("tfmem: ")]
    for word in words:
        assert word in line


def finding_ids(run):
    return [finding["id"] for finding in run["findings"]]


def asked_for(device, category):
    """The bytes of a category less the allocator's slack, which the JSON gives only in all."""
    return sum(each.requested_bytes for each in device.tensors if each.category == category)


def cards_of(run):
    return tfmem.load(run["capture_dir"])._runs[0].capture.devices


def requested_peak(run):
    device = run["devices"][0]
    return device["peak_bytes"] - device["slack_bytes"]


def _events_of(result):
    events = read_trace(*find_traces(Path(result["profile_dir"]))).events
    [own] = (
        each for name, each in events.items() if name in ("GPU_0_bfc", "bfc_cpu_allocator_for_gpu")
    )
    return own


def most_requested(result):
    """At any moment. Slack can put the allocator's own peak at a moment when less is asked for."""
    live, total, most = {}, 0, 0
    for each in _events_of(result):
        total -= live.pop(each.address, 0)
        if each.allocates:
            live[each.address] = each.requested
            total += each.requested
            most = max(most, total)
    return most


def large_requests(result, op=None):
    """What a run's ops asked for, in whole MiB, as a sparse gradient's size follows its ids."""
    own = _events_of(result)
    asked = (each for each in own if each.op and op in (None, each.op) and not each.scratch)
    return {each.requested // MIB for each in asked} - {0}


def tensor(category, mib, op="op", **rest):
    size = int(mib * MIB)
    return Tensor(category=category, op=op, bytes=size, **{"requested_bytes": size, **rest})


def made_up(*tensors, title="model", model=None, workload=None, device=None, **rest):
    """A capture of a 16 GiB card, whose peak is these tensors."""
    peak = sum(each.bytes for each in tensors)
    card = Device(
        kind="simulated",
        name="card",
        label="GPU:0",
        peak_bytes=peak,
        total_bytes=16 * GIB,
        limit_bytes=15 * GIB,
        pool_bytes=peak,
        process_bytes=peak + 300 * MIB,
        tensors=list(tensors),
    )
    return Capture(
        title=title,
        workload=Workload(model=title, **(workload or {})),
        model=ModelFacts(**(model or {})),
        devices=[msgspec.structs.replace(card, **(device or {}))],
        **{"memory_policy": "growth", **rest},
    )


def saved(capture, folder):
    folder.mkdir(parents=True)
    write_capture(capture, folder)
    return folder
