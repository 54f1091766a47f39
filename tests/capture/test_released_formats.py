"""Captures that a release wrote, and what its --json said of them. None is ever regenerated."""

import json
import shutil

import msgspec
import pytest
from support import ROOT, flowing

import tfmem
from tfmem.analysis.assembly import capture_of_run
from tfmem.capture.layout import CAPTURE_FILE, NOTES_FILE
from tfmem.capture.store import read_capture
from tfmem.job.protocol import Notes
from tfmem.worker.keras.config_facts import facts_of_config

CAPTURES = ROOT / "tests/captures"


def assert_kept(stored, read):
    if isinstance(stored, dict):
        for key, value in stored.items():
            assert_kept(value, read[key])
    elif isinstance(stored, list):
        for pair in zip(stored, read, strict=True):
            assert_kept(*pair)
    else:
        assert stored == read


@pytest.mark.parametrize("path", sorted(CAPTURES.glob("*.json")), ids=lambda path: path.stem)
def test_it_opens_whole(path):
    stored, report = json.loads(path.read_text()), tfmem.load(path)
    assert_kept(stored, msgspec.json.decode(msgspec.json.encode(read_capture(path))))
    assert stored["title"] in report.to_html()
    assert ("does not fit" in flowing(str(report))) == (stored["outcome"] == "out_of_memory")


@pytest.mark.parametrize(
    ("name", "doubt"), [("uncollected", "uncollected"), ("gaps", "context_size")]
)
def test_a_doubt_outlives_the_run(in_process, name, doubt):
    _, out, _ = in_process("report", "--json", CAPTURES / f"format-1-run-{name}.json")
    [run] = json.loads(out)["runs"]
    assert [each["id"] for each in run["verdict_reasons"]] == [doubt]


OF_9E314B2 = ["diagnose-train", "diagnose-oom", "run-leak", "run-oom"]
OF_6B3FFC8 = ["diagnose-generate", "run-jax", "run-needed-oom"]


@pytest.mark.parametrize("name", OF_9E314B2 + OF_6B3FFC8)
def test_its_report_has_every_key_and_figure_that_it_had(in_process, name):
    [then] = json.loads((CAPTURES / f"reports/format-1-{name}.json").read_text())["runs"]
    status, out, _ = in_process("report", "--json", CAPTURES / f"format-1-{name}.json")
    [now] = json.loads(out)["runs"]
    assert status == (3 if name.endswith("oom") else 0)
    assert {each["id"] for each in then.pop("findings")} <= {each["id"] for each in now["findings"]}
    assert_kept(then, now | {"capture_dir": None})


def test_the_workers_notes_give_the_capture_again(tiny, tmp_path):
    folder = shutil.copytree(tiny["capture_dir"], tmp_path / "copy")
    notes = msgspec.json.decode((folder / NOTES_FILE).read_bytes(), type=Notes)
    assert any(phase.ops for phase in notes.measured.phases)
    assert capture_of_run(notes, folder).devices == read_capture(folder / CAPTURE_FILE).devices


def test_a_model_with_no_limit_on_its_positions(tmp_path):
    """XLNet's config gives -1 for them, which a release copied into its captures."""
    from transformers import XLNetConfig

    assert facts_of_config(XLNetConfig()).positions is None
    stored = json.loads(min(CAPTURES.glob("*.json")).read_text())
    stored["model"]["positions"] = XLNetConfig().max_position_embeddings
    (tmp_path / CAPTURE_FILE).write_text(json.dumps(stored))
    assert read_capture(tmp_path / CAPTURE_FILE).title == stored["title"]
