"""The main job, end to end."""

import json
import os
from pathlib import Path

import pytest
from support import (
    ROOT,
    TINY_ALBERT,
    details_of,
    finding_ids,
    flowing,
    json_of,
    requested_peak,
    tfmem_command,
)

import tfmem
from tfmem.device.cards import ASSUMED_CONTEXT_BYTES, find_card
from tfmem.simulator.environment import simulated_environment
from tfmem.units import GIB, MIB


def test_albert_needs_45_mib_of_a_30_gib_pool(albert):
    [device] = albert["devices"]
    assert (device["kind"], device["name"]) == ("simulated", "v100-32gb")
    assert device["greedy_pool_bytes"] == pytest.approx(30.4 * GIB, rel=0.005)
    assert device["phases"]["load"]["live_bytes"] == pytest.approx(45 * MIB, rel=0.03)
    assert device["peak_bytes"] == pytest.approx(2.6 * GIB, rel=0.05)
    assert albert["workload"]["parameters"] == 11_685_122
    assert finding_ids(albert) == ["greedy_preallocation", "shared_layers"]


def test_the_parts_add_up(albert):
    [device] = albert["devices"]
    assert sum(device["peak"].values()) == device["peak_bytes"]
    assert device["peak"]["unattributed"] == 0  # or the sum would hold whatever was missed
    assert device["process_bytes"] - device["pool_bytes"] == ASSUMED_CONTEXT_BYTES
    assert device["peak_bytes"] <= device["pool_bytes"] < device["greedy_pool_bytes"]


def test_the_report_opens_with_its_answer_and_fits_a_terminal(albert, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    text = tfmem.load(albert["capture_dir"]).details()
    assert flowing(text).startswith("albert-base-v2 fits on a simulated v100-32gb. It needs")
    assert "greedy pool of 30.4 GiB" in flowing(text)
    assert "tfmem.configure(memory_growth=True)" in text
    assert "Independent ops run in no fixed order" in flowing(text)
    assert f"tensorboard --logdir {albert['profile_dir']}" in text
    assert all(len(line) <= 80 for line in text.splitlines() if albert["capture_dir"] not in line)


def test_a_limit_is_a_hard_cap_with_the_context_on_top(diagnose):
    run = diagnose(f"--flagfile={ROOT / 'flags/limit_1024.flags'}")
    [device] = run["devices"]
    assert device["pool_bytes"] == GIB
    assert device["process_bytes"] == pytest.approx(1.3 * GIB, rel=0.01)
    assert "hard cap, with the context on top" in details_of(run)


def test_the_physical_path_takes_the_greedy_pool_that_growth_reported(tiny, tmp_path):
    """The worker is told that the card is real, and is given the stand-in driver."""
    flags = ["--device=gpu", "--mode=load", "--memory_policy=greedy", f"--output_dir={tmp_path}"]
    with simulated_environment(find_card("v100-32gb")) as variables:
        variables["CUDA_VISIBLE_DEVICES"] = "0"
        finished = tfmem_command("diagnose", *TINY_ALBERT, "--json", *flags, env=variables)
    [device] = json_of(finished)["runs"][0]["devices"]
    assert (device["kind"], device["context_assumed"]) == ("gpu", False)
    assert device["pool_bytes"] == tiny["devices"][0]["greedy_pool_bytes"]


def test_real_arithmetic_asks_for_what_the_simulated_card_does(diagnose, tiny):
    run = diagnose(*TINY_ALBERT, "--device=cpu")
    [device] = run["devices"]
    assert requested_peak(run) == pytest.approx(requested_peak(tiny), rel=0.05)
    assert (device["process_bytes"], device["greedy_pool_bytes"]) == (None, None)


def test_not_fitting_is_a_result(diagnose):
    run = diagnose(*TINY_ALBERT, "--memory_limit=256", "--batch_size=512", status=3)
    failure = run["failure"]
    assert run["outcome"] == "out_of_memory"
    assert 0 < failure["in_use_bytes"] <= 256 * MIB
    assert failure["requested_bytes"] >= 512 * 128 * 128 * 4
    report = tfmem.load(run["capture_dir"])
    assert not report.fits
    assert failure["op"] in "".join(report.details().split())
    log = Path(run["capture_dir"], "worker.log").read_text()
    assert "ran out of memory trying to allocate" in log


def test_the_python_entry_point_gives_what_the_command_does(tiny, tmp_path, monkeypatch):
    # Measuring afresh replaces the cache's entry, which other tests expect to be that of `tiny`.
    for entry in Path(os.environ["TFMEM_CACHE_DIR"]).glob("*.zip"):
        (tmp_path / entry.name).hardlink_to(entry)
    monkeypatch.setenv("TFMEM_CACHE_DIR", str(tmp_path))
    overrides = TINY_ALBERT[1].partition("=")[2]
    report = tfmem.profile(
        "albert-base-v2", config_overrides=overrides, output_dir=tmp_path, cache=False
    )
    [run] = json.loads(json.dumps(report.to_dict()))["runs"]
    assert not run["cached"]
    assert run["workload"] == tiny["workload"]
    assert requested_peak(run) == pytest.approx(requested_peak(tiny), rel=0.02)
    assert report._repr_html_().startswith("<iframe")


def test_two_cards_each_pay_for_the_weights(diagnose, tiny):
    run = diagnose(*TINY_ALBERT, "--gpus=2")
    weights = tiny["devices"][0]["peak"]["weights"]
    assert [device["peak"]["weights"] for device in run["devices"]] == pytest.approx(
        [weights, weights], rel=0.25
    )
    assert "unreliable_simulation" not in finding_ids(run)
    assert "16 x 128 per card (32 in all)" in details_of(run)
