"""PyTorch's own estimate of two steps of the GPT-2 replay, on fake tensors. It prints the peak."""

from pathlib import Path

from tfmem.simulator.pytorch import load_with_its_import

load_with_its_import()  # so that it imports without NVIDIA's libraries, and as quickly as in `run`

from torch._subclasses.fake_tensor import FakeTensorMode  # noqa: E402
from torch.distributed._tools.mem_tracker import MemTracker  # noqa: E402

source = (Path(__file__).parents[1] / "accuracy/replays/gpt2_torch.py").read_text()
source = source.replace(".cuda()", "").replace('device="cuda"', 'device="cpu"')
model, loop = source.partition("\nprint(")[0].split("for _ in range(6):")
names: dict = {}
with FakeTensorMode():
    exec(model, names)
    tracker = MemTracker()
    tracker.track_external(names["net"], names["optimizer"])
    with tracker:
        for _ in range(2):
            exec(f"if True:{loop}", names)
            tracker.reset_mod_stats()
print(max(each["Total"] for each in tracker.get_tracker_snapshot("peak").values()))
