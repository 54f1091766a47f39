"""Running one script many times on the simulated card, and importing TensorFlow only once."""

import contextlib
import importlib
import os
import signal
from pathlib import Path

from tfmem.job.channel import Channel
from tfmem.job.protocol import Ended, Forked, Job
from tfmem.simulator.environment import card_variables
from tfmem.worker.script import environment


def fork_for_each_job(channel: Channel, folder: Path) -> Job:
    """Returns only in a fork, with its job. No card is opened before that."""
    os.environ["TF_JIT_CACHE_DIR"] = str(folder / "kernels")  # which some eager ops compile
    environment.Loading()
    environment.keep_tensorflows_log()
    importlib.import_module("tensorflow")
    jobs = channel.messages()  # by no path, as the shield's shadow is cleared between jobs
    while True:
        job: Job = next(jobs)
        if pid := os.fork():
            status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
            with contextlib.suppress(ProcessLookupError):
                os.killpg(pid, signal.SIGKILL)
            channel.send(Ended(status))
        else:
            jobs.close()
            os.setpgid(0, 0)
            target = job.target
            card, context = target.simulated_card, target.simulated_context_bytes
            os.environ.update(card_variables(card, target.gpus, context, target.others_bytes))
            os.environ.update({"TFMEM_SIM_UNBOUNDED": "1"} if job.unbounded else {})
            channel.send(Forked(os.getpid()))
            return job
