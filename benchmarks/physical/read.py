"""Usage: python read.py SCRIPT NAME. Runs it plainly, and prints what JAX and NVML counted."""

import json
import os
import runpy
import sys

import jax
import pynvml


def main() -> None:
    del sys.argv[0]
    error = None
    try:
        runpy.run_path(sys.argv[0], run_name="__main__")
        jax.block_until_ready([each for each in jax.live_arrays() if not each.is_deleted()])
    except Exception as failure:
        error = str(failure)[:200]
    pynvml.nvmlInit()
    listed = pynvml.nvmlDeviceGetComputeRunningProcesses(pynvml.nvmlDeviceGetHandleByIndex(0))
    held = next((each.usedGpuMemory for each in listed if each.pid == os.getpid()), None)
    print("READ", json.dumps({**jax.devices()[0].memory_stats(), "process": held, "error": error}))


if __name__ == "__main__":
    main()
