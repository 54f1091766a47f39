"""Starting a worker on the first device that works."""

import os
import threading
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import msgspec
import psutil

from tfmem.capture.records import DeviceKind
from tfmem.capture.store import Draft
from tfmem.device import nvml
from tfmem.device.size_errors import host_limit
from tfmem.errors import NoDeviceError, TfmemError, UsageError
from tfmem.job.environments import installed
from tfmem.job.protocol import JAX_POOL_VARIABLES, LOG_SETTINGS, Job, Opened
from tfmem.job.source import Script, TorchModel
from tfmem.job.target import Target
from tfmem.job.versions import bug_report, release
from tfmem.launch.child_processes import CARD_USERS_FILE
from tfmem.launch.cleanup import Cleanup, kill_shielded
from tfmem.launch.process import CrashError, Worker
from tfmem.launch.progress import Progress
from tfmem.simulator import engines
from tfmem.simulator import environment as simulator
from tfmem.simulator.file_shield import shielded
from tfmem.units import MIB

DEFAULT_TIMEOUT = 3600.0

_NAMES = {"gpu": "a GPU", "simulated": "the simulated card", "cpu": "the CPU"}


class Launcher:
    """Starts workers that share a draft's folder and its log."""

    def __init__(self, draft: Draft, progress: Progress, timeout: float | None) -> None:
        self.draft, self.progress = draft, progress
        self.stopping = threading.Event()  # interrupts the workers of other threads
        self._timeout = DEFAULT_TIMEOUT if timeout is None else timeout
        if not self._timeout > 0:
            raise UsageError(f"timeout must be a number of seconds above 0, not {timeout}.")

    def beside(self, draft: Draft, progress: Progress) -> "Launcher":
        """A launcher for another thread, whose workers need a folder of their own."""
        other = Launcher(draft, progress, self._timeout)
        other.stopping = self.stopping
        return other

    @contextmanager
    def start(self, job: Job) -> Iterator[Worker]:
        """Starts a worker on the first of the target's devices that opens, for one block.

        If the worker crashes, or tfmem fails in it or in the block, the log is kept and named.
        """
        target, problem = job.target, ""
        for kind in target.kinds():
            if problem and kind == "cpu" and not _can_use_the_cpu(job):
                break
            if problem:
                self.progress.note(_falling_back(problem, target, kind))
            try:
                with ExitStack() as stack:
                    yield self._open(msgspec.structs.replace(job, kind=kind), stack)
                return
            except NoDeviceError as error:  # which only opening raises
                problem = f"Cannot use {_NAMES[kind]}: {error}."
            except CrashError as error:
                raise TfmemError(f"{error} The log is in {self.draft.keep_log()}") from None
            except (TfmemError, OSError):
                raise
            except Exception as error:
                raise bug_report(error, self.draft.keep_log(), target.python) from None
        if target.device == "gpu":
            raise TfmemError(f"{problem} Try --device=simulated.")
        raise TfmemError(f"{problem} Try --device=cpu." if _can_use_the_cpu(job) else problem)

    def _open(self, job: Job, stack: ExitStack) -> Worker:
        cleanup = stack.enter_context(closing(Cleanup()))
        if self.draft.is_hidden:
            cleanup.add("folder", self.draft.path)
        variables, shield = stack.enter_context(_environment(job)), None
        if job.kind == "simulated":
            cleanup.add("folder", simulator.folder_of(variables))
        if job.kind == "simulated" and job.source.runs_users_code:
            shield = stack.enter_context(shielded(variables, [self.draft.path], job.is_trial))
            cleanup.add("shadow", shield.folder)
            stack.callback(kill_shielded, shield.folder)
            variables = shield.variables
        if job.unbounded:
            variables["TFMEM_SIM_UNBOUNDED"] = "1"
        if job.kind == "simulated" and job.purpose == "script":
            variables["TFMEM_CARD_USERS"] = str(self.draft.path / CARD_USERS_FILE)
            variables["MPLBACKEND"] = "Agg"  # a window would wait for someone to close it
            variables["EQX_ON_ERROR"] = "nan"  # or Equinox's checks would fail on uncomputed values
        worker = Worker(
            job, self.draft.path, variables, self.progress, self._timeout, self.stopping
        )
        stack.enter_context(closing(worker))
        cleanup.add("process", worker.pid)
        worker.shield = shield
        try:
            if warning := worker.expect(Opened).warning:
                self.progress.note(warning)
        except CrashError as error:
            can_fall_back = job.kind == "simulated" and _can_use_the_cpu(job)
            if not can_fall_back or error.was_stopped or host_limit():
                raise
            log = self.draft.keep_log()
            raise NoDeviceError(f"TensorFlow did not start on it (see {log})") from None
        return worker


def will_simulate(target: Target, progress: Progress) -> bool:
    """Whether a worker would be given the simulated card, as far as can be told without one."""
    kinds = list(target.kinds())
    if "simulated" not in kinds or simulator.why_unavailable():
        return False
    if kinds[0] == "gpu":
        if nvml.card_count():
            return False
        progress.note(
            _falling_back(f"Cannot use a GPU: {nvml.why_no_cards()}.", target, "simulated")
        )
    return True


def _can_use_the_cpu(job: Job) -> bool:
    """Only TensorFlow keeps a count of memory there."""
    return job.workload.backend == "tensorflow"


def _falling_back(problem: str, target: Target, kind: DeviceKind) -> str:
    if kind == "simulated":
        like = ", like this machine's" if target.own_card else ""
        caveat = f" ({target.simulated_card.name}{like})"
    else:
        caveat = f", which cannot say what fits on a {target.card}" if target.card else ""
    return f"{problem} Using {_NAMES[kind]}{caveat}."


@contextmanager
def _environment(job: Job) -> Iterator[dict[str, str]]:
    variables, target = dict(os.environ), job.target
    if target.python:
        variables |= _for_another_environment(target.python)
    if not (isinstance(job.source, Script) and job.purpose == "script"):
        # The other allocators give the profiler nothing, and the policy is the target's to choose.
        for name in ("TF_GPU_ALLOCATOR", "TF_FORCE_GPU_ALLOW_GROWTH", *JAX_POOL_VARIABLES):
            variables.pop(name, None)
        variables |= LOG_SETTINGS | {"KERAS_BACKEND": job.workload.backend}
    elif job.source.policy_given:
        variables.pop("TF_FORCE_GPU_ALLOW_GROWTH", None)
    if (job.source.changes if isinstance(job.source, Script) else job.workload).expandable_segments:
        for name in ("PYTORCH_CUDA_ALLOC_CONF", *variables.keys() & {"PYTORCH_ALLOC_CONF"}):
            variables[name] = f"{variables.get(name, '')},expandable_segments:True".lstrip(",")
    if isinstance(job.source, TorchModel):
        variables |= {"USE_TF": "0", "USE_TORCH": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
        variables["USE_HUB_KERNELS"] = "0"  # which are code from the hub
    if job.source.needs_tf_keras:
        variables |= {
            "TF_USE_LEGACY_KERAS": "1",
            "USE_TF": "1",
            "USE_TORCH": "0",
            "HF_HUB_DISABLE_PROGRESS_BARS": "1",
        }
    if job.kind == "cpu":
        # Nothing stops the CPU's allocator waiting 10 s before it fails. So a search gives it
        # what is free, and holds each trial's peak against the limit.
        limit = None if job.purpose == "trials" else target.cpu_limit
        yield variables | {
            "CUDA_VISIBLE_DEVICES": "-1",
            "TF_CPU_ALLOCATOR_USE_BFC": "true",
            "TF_CPU_BFC_MEM_LIMIT_IN_MB": str((limit or _free_host_memory()) // MIB),
            "TF_ENABLE_ONEDNN_OPTS": "0",  # oneDNN brings an allocator of its own
        }
    elif job.kind == "gpu":
        if not nvml.card_count():
            raise NoDeviceError(nvml.why_no_cards())
        yield variables
    else:
        if reason := simulator.why_unavailable():
            raise NoDeviceError(reason)
        with simulator.simulated_environment(
            target.simulated_card,
            target.gpus,
            context_bytes=target.simulated_context_bytes,
            others_bytes=target.others_bytes,
            base=variables,
        ) as simulated:
            yield simulated


def _for_another_environment(python: str) -> dict[str, str]:
    """As if it were active. It is lent tfmem's cuDNN, unless it has one that can be asked."""
    variables = {"PATH": os.pathsep.join([str(Path(python).parent), os.environ.get("PATH", "")])}
    # The wheels for CUDA 12 and 13 write the same files, so with both either may be the one there.
    own = filter(None, (installed(f"nvidia-cudnn-cu{cuda}", python) for cuda in (12, 13)))
    has_own = min(map(release, own), default=()) >= engines.OLDEST_CUDNN
    if not has_own and (library := engines.find_cudnn()):
        variables[engines.FOLDER_VARIABLE] = str(library.parent)
    return variables


def _free_host_memory() -> int:
    """Most of what is free, as an error from the allocator beats a kill by the kernel."""
    return int(psutil.virtual_memory().available * 0.9)
