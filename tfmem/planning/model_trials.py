"""Trials of batch sizes on one card. A worker that a failure has broken is replaced."""

from contextlib import ExitStack

import msgspec

from tfmem.analysis.assembly import capture_of_run
from tfmem.analysis.autotuning import Scratch, assumed_scratch
from tfmem.analysis.verdict import Evidence, judge
from tfmem.capture.store import Draft
from tfmem.device.size_errors import is_xlas_refusal
from tfmem.errors import BugError
from tfmem.job.protocol import Job, Measurement, Notes, Size, Tried
from tfmem.launch.launcher import Launcher
from tfmem.launch.process import OverflowCrashError, Worker
from tfmem.planning.subject import OUT_OF_MEMORY, Trial, too_large_for_an_op, trial_of
from tfmem.text import error_line
from tfmem.traces.allocator_log import pool_limit, scan_log


class TrialRunner:
    def __init__(self, job: Job, launcher: Launcher) -> None:
        self._job = msgspec.structs.replace(job, purpose="trials")
        self._launcher = launcher
        self._stack = ExitStack()
        self._worker: Worker | None = None
        self._tried: dict[tuple[int, int], Trial] = {}

    def __enter__(self) -> "TrialRunner":
        try:
            self._start()
        except BaseException as error:
            self._stack.__exit__(type(error), error, error.__traceback__)
            raise
        return self

    def __exit__(self, *error: object) -> None:
        self._stack.__exit__(*error)  # type: ignore[arg-type]

    def _start(self) -> Worker:
        self._worker = self._stack.enter_context(self._launcher.start(self._job))
        self.loaded, self.kind = self._worker.expect(Measurement), self._worker.job.kind
        self.fixed_bytes = max(self.loaded.phases[0].live_bytes)  # the weights and the optimizer
        told = self.loaded.devices[0].limit_bytes
        limit = told or pool_limit(scan_log(self._worker.log, self._worker.log_start))
        if self.kind != "cpu" and limit is None:
            raise BugError("TensorFlow's log does not give the pool's size in words that it knows")
        self.room = self._job.target.cpu_limit if self.kind == "cpu" else limit
        return self._worker

    def stop(self) -> None:
        """Gives the card back. The next trial starts another worker."""
        self._stack.close()
        self._worker = None

    def trial(self, batch: int, length: int, may_be_invalid: bool = False) -> Trial:
        if (batch, length) not in self._tried:
            self._tried[batch, length] = self._run(Size(batch, length, may_be_invalid))
        return self._tried[batch, length]

    def _run(self, size: Size) -> Trial:
        worker = self._worker or self._start()
        length = f" x {size.length:,}" if self.loaded.model.takes_sequences else ""
        worker.show(f"trying a batch of {size.batch:,}{length}")
        worker.send(size)
        try:
            tried = worker.expect(Tried)
        except OverflowCrashError as error:
            self.stop()
            return too_large_for_an_op(error.check)
        if tried.outcome == "ok" and not tried.peaks:
            self.stop()
            return self._run(size)
        # An error aborts the collective ops for the life of the process, and XLA, when it finds
        # no room, frees the variables that it was lent.
        if tried.outcome != "ok" and (self._job.target.gpus > 1 or is_xlas_refusal(tried.error)):
            self.stop()
        return self._judged(tried)

    def _judged(self, tried: Tried) -> Trial:
        peak, largest = max(tried.peaks, default=0), tried.largest_convolution
        if tried.outcome == "failed":
            return too_large_for_an_op(tried.error)
        if tried.outcome != "ok" or (self.kind == "cpu" and peak > (self.room or peak)):
            return OUT_OF_MEMORY
        scratch = assumed_scratch(peak, largest) if largest else None
        if tried.pool_bytes and self.kind == "simulated":
            scratch = Scratch(tried.pool_bytes)
        evidence = Evidence(
            peak=peak,
            room=self.room,
            scratch=scratch,
            backend=self.loaded.backend,
            context_margin=self.loaded.devices[0].context_margin,
            guessed_workspace=tried.guessed_workspace,
            uncomputed=tried.invented_ops,
            failed_hooks=tried.failed_hooks,
            card=self._job.target.simulated_card.name if self.kind == "simulated" else "",
            is_limited=bool(self._job.target.limit),
            asked_card=self._job.target.card if self.kind == "cpu" else None,
        )
        return Trial(
            judge(evidence),
            tried.peaks,
            scratch=evidence.scratch,
            needed_with_any_context=evidence.needed_with_any_context,
            invented_ops=tried.invented_ops,
            seconds=tried.seconds,
        )


def fresh_trial(job: Job, launcher: Launcher, batch: int, length: int) -> Trial:
    """Makes the run that `diagnose` would, where the pool's history or XLA's scratch matters."""
    workload = msgspec.structs.replace(job.workload, batch_size=batch, seq_length=length)
    with Draft(launcher.draft.destination.parent, "plan-trial") as draft:
        beside = launcher.beside(draft, launcher.progress)
        with beside.start(msgspec.structs.replace(job, workload=workload)) as worker:
            worker.show(f"trying {batch:,} x {length:,} in a new process")
            try:
                measured = worker.expect(Measurement)
            except OverflowCrashError as error:
                return too_large_for_an_op(error.check)
            if measured.outcome == "failed":
                return too_large_for_an_op(error_line(measured.error))
            if measured.outcome != "ok":
                return OUT_OF_MEMORY
            return trial_of(capture_of_run(Notes(worker.job, measured), draft.path))
