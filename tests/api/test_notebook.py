"""The notebook, run from top to bottom."""

import re

import nbformat
import psutil
import pytest
from nbclient import NotebookClient
from support import ROOT, flowing


def shown(cell):
    return flowing(
        " ".join(
            each.get("text") or each.data["text/html"]
            for each in cell.outputs
            if "text" in each or "text/html" in each.data
        )
    )


def test_the_notebook_runs(albert, tmp_path, monkeypatch):
    notebook = nbformat.read(ROOT / "notebooks/albert_memory.ipynb", 4)
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    install = cells[0].source.replace('SOURCE = ".."', f"SOURCE = {str(ROOT)!r}")
    # It is only rehearsed here, to save time. `.ci/versions colab` runs it as it is.
    cells[0].source = install.replace('"install",', '"install", "--dry-run", "--no-deps",')
    assert "--dry-run" in cells[0].source
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    try:
        NotebookClient(notebook, timeout=600, resources={"metadata": {"path": tmp_path}}).execute()
    finally:
        for process in psutil.process_iter(["cmdline"]):  # TensorBoard outlives the kernel
            if any(str(tmp_path) in word for word in process.info["cmdline"] or []):
                process.kill()

    _, page, peak, limit, comparison, plan, tensorboard = map(shown, cells)
    assert "greedy pool of 30.4 GiB" in page
    # These are two runs, and without XLA the order of ops moves a peak a little.
    mib = int(re.search(r"simulated: ([\d,]+) MiB", peak)[1].replace(",", ""))
    assert mib == pytest.approx(albert["devices"][0]["peak_bytes"] / 2**20, rel=0.005)
    assert "a pool of 1,024 MiB" in limit
    assert "higher than albert-base-v2" in comparison
    assert "The largest batch" in plan
    assert "tensorboard-frame" in tensorboard
