"""The run behind `plan`: one traced step, tried at any size asked for."""

import functools
import time
from typing import TYPE_CHECKING, Any

from tfmem.capture.workload import Workload
from tfmem.device.size_errors import is_op_error, outcome_on_card
from tfmem.job.channel import POLL_SECONDS, Channel
from tfmem.job.protocol import Doing, Size, Tried
from tfmem.structs import replace
from tfmem.text import error_line
from tfmem.worker import error_boundary, uncomputed
from tfmem.worker.backends import part_of
from tfmem.worker.error_boundary import failed_hooks
from tfmem.worker.models.builders import make_subject
from tfmem.worker.models.diagnose import STEPS_TO_SETTLE
from tfmem.worker.session import Session

if TYPE_CHECKING:  # as it imports TensorFlow
    from tfmem.worker.models.subject import Subject

_TRACING_ERRORS = (ValueError, TypeError, AssertionError)


def serve_trials(session: Session, channel: Channel) -> None:
    """Answers with what the model and its optimizer take, and then with a trial of each size."""
    channel.send(Doing("loading the model"))
    subject, failure = make_subject(session.job), None
    own = part_of(session.backend.name, "steps")
    strategy = own.make_strategy(session.devices.labels, subject.workload.sharding)
    try:
        with session.phase("load"), strategy.scope():
            subject.load()
            if subject.workload.quantize:
                subject.quantize()
            if subject.workload.mode == "train":
                subject.build_optimizer()
    except Exception as error:
        if outcome_on_card(error) is None:
            raise
        failure = error
    channel.send(session.finish(failure, subject.describe()))
    step = _AnySize(subject, strategy, len(session.devices.labels))
    error_boundary.give_up = lambda error: channel.send(Tried("out_of_memory", error=str(error)))
    while failure is None:
        while (size := channel.poll()) is None:
            time.sleep(POLL_SECONDS)
        channel.send(_try(subject, step, size, session))


def _sized(workload: Workload, size: Size) -> Workload:
    return replace(workload, batch_size=size.batch, seq_length=size.length)


class _AnySize:
    """A step that is traced once, or once for each length if the model has to know that."""

    def __init__(self, subject: "Subject", strategy: Any, replicas: int) -> None:
        self._subject, self._strategy, self._replicas = subject, strategy, replicas
        self._needs_length, self.calls = False, 0
        self._step = functools.cache(self._make_step)

    def __call__(self, batch: Any, length: int) -> None:
        self.calls += 1
        if not self._needs_length:
            try:
                self._step(None)(batch)
                return
            except _TRACING_ERRORS as error:
                if outcome_on_card(error):
                    raise
                self._needs_length = True
        self._step(length)(batch)

    def _make_step(self, length: int | None) -> Any:
        subject, own = self._subject, part_of(self._subject.workload.backend, "steps")
        if subject.workload.mode == "generate":  # which is traced for each shape
            return own.generation_step(subject)
        make = own.training_step if subject.workload.mode == "train" else own.inference_step
        if subject.workload.backend != "tensorflow":
            return make(subject, self._strategy)
        sizes = (Size(n, length or n) for n in (2, 3))
        batches = (subject.make_batch(_sized(subject.workload, size)) for size in sizes)
        return make(subject, self._strategy, [own.specs_of(*batches)] * self._replicas)


def _try(subject: "Subject", step: _AnySize, size: Size, session: Session) -> Tried:
    labels, place = session.devices.labels, part_of(session.backend.name, "steps").place_batch
    earlier, is_reset = session.backend.live_and_peak()[1], session.backend.reset_peak()
    session.take_largest_guess()  # that of a trial which failed
    try:
        batch = place(subject.make_batch(_sized(subject.workload, size)), labels)
        for _ in range(STEPS_TO_SETTLE):
            started = time.perf_counter()
            step(batch, size.length)
            session.backend.synchronise()
    except Exception as error:
        outcome = outcome_on_card(error)
        is_of_the_size = is_op_error(error) or isinstance(error, (RuntimeError, *_TRACING_ERRORS))
        if outcome is None and not (size.may_be_invalid and is_of_the_size):
            raise
        return Tried(outcome or "failed", error=error_line(error))
    seconds, peaks = time.perf_counter() - started, session.backend.live_and_peak()[1]
    if not is_reset and peaks == earlier and step.calls > STEPS_TO_SETTLE:
        return Tried("ok")  # only a new process can tell its peak
    convolutions = session.backend.convolutions
    largest = convolutions.take_largest_compiled() if convolutions else 0
    steering, guess = list(uncomputed.steering), session.take_largest_guess()
    pool = session.backend.read_devices()[0].pool_bytes if session.backend.name == "torch" else None
    return Tried("ok", peaks, seconds, None, steering, largest, failed_hooks, guess, pool)
