"""`report` on captures, and on traces that tfmem did not record."""

import json
import shutil
from pathlib import Path

import pytest
from support import assert_refused, finding_ids, flowing, made_up, saved, tensor

import tfmem
from tfmem.traces import schemas
from tfmem.traces.xplane import find_traces
from tfmem.units import MIB


def profile_own_program(folder):
    import tensorflow as tf

    kept = []
    for card in range(len(tf.config.list_physical_devices("GPU"))):
        with tf.device(f"GPU:{card}"):
            kept.append(tf.zeros([1024, 1024]))
    with tf.profiler.experimental.Profile(str(folder)):
        tf.range(3) + 1
        for card, earlier in enumerate(kept):
            with tf.device(f"GPU:{card}"):
                tf.tile(earlier, [card + 2, 1])


@pytest.fixture(scope="module")
def foreign(on_card, tmp_path_factory):
    folder = tmp_path_factory.mktemp("logs")
    on_card(profile_own_program, folder, count=2)
    return folder


def test_a_log_folder_with_two_devices(foreign):
    [run] = tfmem.load(foreign).to_dict()["runs"]
    assert [round(device["peak_bytes"] / MIB) for device in run["devices"]] == [12, 16]
    assert [round(device["peak"]["unattributed"] / MIB) for device in run["devices"]] == [4, 4]
    assert run["devices"][0]["process_bytes"] is None
    assert "before_the_trace" in finding_ids(run)


def test_several_hosts(foreign, tmp_path):
    space = schemas.XSpace.FromString(find_traces(foreign)[0].read_bytes())
    for host in ("north", "south"):
        space.hostnames[:] = [host.encode()]
        (tmp_path / f"{host}.xplane.pb").write_bytes(space.SerializeToString())
    names = [device["name"] for device in tfmem.load(tmp_path).to_dict()["runs"][0]["devices"]]
    assert names == ["GPU:0 of north", "GPU:1 of north", "GPU:0 of south", "GPU:1 of south"]


def test_a_trace_that_spells_out_its_strings_as_old_versions_did(foreign, tmp_path):
    space = schemas.XSpace.FromString(find_traces(foreign)[0].read_bytes())
    del space.hostnames[:]
    for plane in space.planes:
        words = {entry.key: entry.value.name for entry in plane.stat_metadata}
        for stat in (s for line in plane.lines for event in line.events for s in event.stats):
            if stat.WhichOneof("value") == "ref_value":
                stat.str_value = words[stat.ref_value]
    (tmp_path / "old.xplane.pb").write_bytes(space.SerializeToString())
    old, new = tfmem.load(tmp_path / "old.xplane.pb", foreign).to_dict()["runs"]
    assert old["devices"] == new["devices"]
    assert "Tile" in old["devices"][0]["largest_tensors"][0]["op"]


def test_the_peak_of_a_trace_is_xprofs(albert):
    from xprof.convert import raw_to_tool_data

    [trace] = find_traces(Path(albert["profile_dir"]))
    data, _ = raw_to_tool_data.xspace_to_tool_data([str(trace)], "memory_profile", {})
    summary = json.loads(data)["memoryProfilePerAllocator"]["GPU_0_bfc"]["profileSummary"]
    [device] = tfmem.load(trace).to_dict()["runs"][0]["devices"]
    assert device["peak_bytes"] == int(summary["peakStats"]["peakBytesInUse"])
    assert device["peak_bytes"] == albert["devices"][0]["peak_bytes"]


def test_a_trace_with_no_memory_events_gets_the_reasons(on_card, in_process, tmp_path):
    on_card(profile_own_program, tmp_path, count=0)
    status, _, error = in_process("report", tmp_path)
    assert_refused(status, error, "no memory events", "TF_CPU_ALLOCATOR_USE_BFC")


@pytest.mark.parametrize(
    ("name", "spoil", "said"),
    [
        ("a.xplane.pb", lambda data: b"", "is empty"),
        ("a.xplane.pb", lambda data: data[: len(data) // 2], "cut short"),
        (
            "a.xplane.pb",
            lambda data: b"\x89PNG\r\n\x1a\n" + bytes(range(256)),
            "not a TensorFlow profile",
        ),
        ("capture.json", lambda data: b"", "is empty"),
        ("capture.json", lambda data: data[:-9], "cut short"),
        ("capture.json", lambda data: b'{"loss": 1}', "not a tfmem capture"),
        ("capture.json", lambda data: data.replace(b'"format":1', b'"format":99'), "Upgrade"),
        ("capture.json", lambda data: data.replace(b'"simulated"', b"7"), "damaged"),
    ],
)
def test_a_spoiled_file(in_process, tiny, tmp_path, name, spoil, said):
    source = next(Path(tiny["capture_dir"]).rglob("*" + name[1:]))
    (tmp_path / name).write_bytes(spoil(source.read_bytes()))
    status, _, error = in_process("report", tmp_path / name)
    assert_refused(status, error, said)


def test_a_capture_that_was_moved_still_opens(tiny, tmp_path):
    moved = shutil.copytree(tiny["capture_dir"], tmp_path / "moved")
    [run] = tfmem.load(moved).to_dict()["runs"]
    assert run["devices"] == tiny["devices"]
    assert run["profile_dir"] == str(moved / "profile")


@pytest.mark.parametrize(
    ("flags", "status"),
    [
        (["--fail_above=1100"], 0),
        (["--fail_above=1GiB"], 4),
        (["--baseline=before", "--fail_growth=10%"], 0),
        (["--baseline=before", "--fail_growth=5%"], 4),
        (["--baseline=before", "--fail_growth=50MiB"], 4),
        (["--fail_growth=5%"], 2),
    ],
)
def test_thresholds_for_ci(in_process, tmp_path, flags, status):
    saved(made_up(tensor("weights", 1000)), tmp_path / "before")
    saved(made_up(tensor("weights", 1100)), tmp_path / "after")
    assert in_process("report", "after", *flags)[0] == status


def test_a_comparison_opens_with_its_sentence(in_process, albert, tiny):
    status, out, _ = in_process("report", albert["capture_dir"], tiny["capture_dir"])
    assert status == 0
    assert "more on feed-forward activations" in flowing(out.partition("\n\n")[0])


def test_a_name_cannot_steer_the_terminal(in_process, tmp_path):
    name = "\x1b[2J[bold]name"
    saved(made_up(tensor("weights", 1, op=name), title=name), tmp_path / "capture")
    out = in_process("report", "capture")[1]
    assert "\x1b" not in out
    assert "[bold]name" in out


def field_numbers():
    from tensorflow.compiler.xla.service import hlo_pb2
    from tensorflow.tsl.profiler.protobuf import xplane_pb2

    def differences(ours, theirs, seen):
        if (ours.name, theirs.name) in seen:
            return
        seen.add((ours.name, theirs.name))
        for field in ours.fields:
            other = theirs.fields_by_name.get(field.name)
            if other is None and (theirs.name, field.name) == ("XStatMetadata", "stats"):
                continue  # one message of ours serves for both kinds of metadata
            if other is None or other.number != field.number:
                yield f"{theirs.name}.{field.name}"
            elif field.message_type:
                yield from differences(field.message_type, other.message_type, seen)

    pairs = [(schemas.XSpace, xplane_pb2.XSpace), (schemas.HloProto, hlo_pb2.HloProto)]
    return [name for a, b in pairs for name in differences(a.DESCRIPTOR, b.DESCRIPTOR, set())]


def test_the_schemas_are_tensorflows(on_card):
    assert on_card(field_numbers) == []
