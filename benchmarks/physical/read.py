"""Usage: python read.py SCRIPT NAME. Runs it plainly, and prints what was counted.

The counts are those of JAX or PyTorch, and NVML's of the process.
"""

import json
import os
import runpy
import sys

import pynvml


def counts():
    if torch := sys.modules.get("torch"):
        return {"peak": torch.cuda.max_memory_allocated(), "pool": torch.cuda.max_memory_reserved()}
    found = sys.modules["jax"].devices()[0].memory_stats()
    return {"peak": found["peak_bytes_in_use"], "pool": found.get("peak_pool_bytes")}


def wait():
    if torch := sys.modules.get("torch"):
        torch.cuda.synchronize()
    else:
        jax = sys.modules["jax"]
        jax.block_until_ready([each for each in jax.live_arrays() if not each.is_deleted()])


def main():
    del sys.argv[0]
    error = None
    try:
        runpy.run_path(sys.argv[0], run_name="__main__")
        wait()
    except Exception as failure:
        error = str(failure)[:200]
    pynvml.nvmlInit()
    listed = pynvml.nvmlDeviceGetComputeRunningProcesses(pynvml.nvmlDeviceGetHandleByIndex(0))
    held = next((each.usedGpuMemory for each in listed if each.pid == os.getpid()), None)
    print("READ", json.dumps({**counts(), "process": held, "error": error}))


if __name__ == "__main__":
    main()
