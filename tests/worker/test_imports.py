"""What the worker has imported by the time a script starts, which may set variables first."""

import json

from support import tfmem_command


def test_no_library_that_reads_a_variable_is_imported_before_the_script(tmp_path):
    (tmp_path / "train.py").write_text("import json, sys; print(json.dumps(list(sys.modules)))")
    loaded = json.loads(tfmem_command("run", "train.py", cwd=tmp_path).stdout)
    assert "tfmem.worker.monitor" in loaded
    assert not {"numpy", "tensorflow", "jax", "keras", "tf_keras"} & set(loaded)
