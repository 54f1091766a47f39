"""A repeated plan goes on from its trials, while nothing that the script read has changed."""

import socket
import subprocess
import sys
import time

import pytest
from support import json_of, tfmem_command

from tfmem.launch.inputs import fingerprint, outside
from tfmem.simulator.file_shield import shielded

SOURCE = """
import sys, tensorflow as tf
width = int(tf.io.read_file("width.txt"))
for batch in tf.data.Dataset.range(3).batch(1):
    tf.zeros([3, width])
"""


def test_a_plan_is_repeated_from_its_trials_until_an_input_changes(tmp_path):
    (tmp_path / "train.py").write_text(SOURCE)
    (tmp_path / "width.txt").write_text(str(2**20))

    def plan(*flags):
        finished = tfmem_command("plan", "--json", "--card=t4", *flags, "train.py", cwd=tmp_path)
        return json_of(finished)["plans"][0], finished.stderr

    (first, said), (again, said_again) = plan(), plan()
    assert "train.py --batch_size=3 on a simulated t4: fits\n" in said
    assert "trying" not in said_again
    assert again == first | {"cached": True}
    (tmp_path / "width.txt").write_text(str(2**21))
    changed, _ = plan()
    assert not changed["cached"]
    assert changed["peak_bytes"][0] == pytest.approx(2 * first["peak_bytes"][0], rel=0.01)


def looks_of(code, folder):
    with shielded({}, [], notes_looks=True) as shield:
        subprocess.run([sys.executable, "-Sc", code], env=shield.variables, cwd=folder, check=True)
        looks = shield.looks()
        return looks and outside(looks, ["/dev/", "/proc/", str(shield.folder)])


@pytest.mark.parametrize(
    ("code", "change"),
    [
        ("open('data/a').read()", "echo 2 > data/a"),
        ("import os; os.path.exists('data/b')", "touch data/b"),
        ("import os; os.listdir('data')", "touch data/b"),
        ("import os; os.chdir('data'); os.system('cat a')", "rm data/a"),
        ("open('link').read()", "echo 2 > data/b; ln -sf data/b link"),
        ("open('data/a', 'a').write('more'); open('data/a').read()", "echo 2 > data/a"),
    ],
)
def test_what_a_script_read_is_seen_to_change(tmp_path, code, change):
    setup = "mkdir data other; echo 1 > data/a; ln -s data/a link"
    began = time.time_ns() - 10**9
    subprocess.run(setup, shell=True, cwd=tmp_path, check=True)
    before = fingerprint(looks := looks_of(code, tmp_path))
    (tmp_path / "other/unread").touch()
    assert before and fingerprint(looks) == before
    subprocess.run(change, shell=True, cwd=tmp_path, check=True)
    assert fingerprint(looks) != before
    assert "rm" in change or fingerprint(looks, unchanged_since=began) is None


def test_a_script_that_connects_to_anything_is_never_kept(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        code = f"import socket; socket.create_connection({server.getsockname()})"
        assert looks_of(code, tmp_path) is None
