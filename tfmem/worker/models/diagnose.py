"""The run behind `diagnose`: load, one step of inference, two of training or of generation."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from tfmem.device.size_errors import outcome_on_card
from tfmem.job.channel import Channel
from tfmem.job.protocol import Doing
from tfmem.structs import replace
from tfmem.worker import error_boundary
from tfmem.worker.backends import part_of
from tfmem.worker.models.builders import make_subject
from tfmem.worker.session import Session

if TYPE_CHECKING:  # as it imports TensorFlow
    from tfmem.worker.models.subject import Subject

# The first step also builds constants and compiles; the second shows the steady state.
STEPS_TO_SETTLE = 2


def diagnose(session: Session, channel: Channel) -> None:
    channel.send(Doing("loading the model"))
    subject, failure = make_subject(session.job), None
    session.start_trace()

    def give_up(error: Exception) -> None:
        session.end_phase(session.current, completed=False)
        _answer(subject, session, channel, error)

    error_boundary.give_up = give_up
    try:
        _run(subject, session, channel)
    except Exception as error:
        if outcome_on_card(error) is None:
            raise
        failure = error
    _answer(subject, session, channel, failure)


def _answer(
    subject: "Subject", session: Session, channel: Channel, failure: Exception | None
) -> None:
    compiled = _describe_compilation(subject, len(session.devices.labels))
    facts, xla = subject.describe(), subject.workload.xla
    channel.send(session.finish(failure, facts, compiled=compiled, step_compiled=xla))


def _describe_compilation(subject: "Subject", replicas: int) -> str | None:
    """What XLA compiles. tf-keras compiles an optimizer's update on a GPU without being asked."""
    if subject.workload.xla and subject.workload.mode != "load":
        is_whole = replicas == 1 or subject.workload.backend == "jax"
        return "the whole step" if is_whole else "each replica's forward and backward pass"
    inner = getattr(subject.optimizer, "inner_optimizer", subject.optimizer)
    return "the optimizer's update" if getattr(inner, "jit_compile", False) else None


def _run(subject: "Subject", session: Session, channel: Channel) -> None:
    labels, own = session.devices.labels, part_of(session.backend.name, "steps")
    strategy = own.make_strategy(labels, subject.workload.sharding)
    with session.phase("load"), strategy.scope():
        subject.load()
    workload = subject.workload
    if workload.quantize:
        channel.send(Doing("quantizing"))
        with session.phase("quantizing"), strategy.scope():
            subject.quantize()
    if workload.mode == "load":
        return
    if workload.mode == "generate":
        channel.send(Doing("tracing and running generation"))
        _repeat("generation", own.generation_step(subject), subject, session)
        return
    if workload.mode == "infer" or subject.infers_before_training:
        channel.send(Doing("running inference"))
        with session.phase("inputs"):
            inferring = replace(workload, mode="infer")
            batch = own.place_batch(subject.make_batch(inferring), labels)
        with session.phase("inference"):
            own.inference_step(subject, strategy)(batch)
            del batch
    if workload.mode == "infer":
        return
    channel.send(Doing("tracing and running training steps"))
    with session.phase("optimizer"), strategy.scope():
        subject.build_optimizer()
    _repeat("training", own.training_step(subject, strategy), subject, session)


def _repeat(phase: str, step: Callable[[Any], Any], subject: "Subject", session: Session) -> None:
    with session.phase("inputs"):
        place = part_of(session.backend.name, "steps").place_batch
        batch = place(subject.make_batch(subject.workload), session.devices.labels)
    for _ in range(STEPS_TO_SETTLE):
        with session.phase(phase):
            step(batch)
