"""A model as the subject of a plan, and the cache of what was found of it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from msgspec.structs import replace

from tfmem.capture.plans import Edit, Row
from tfmem.capture.store import Draft
from tfmem.errors import UsageError
from tfmem.job.protocol import Job
from tfmem.job.remedies import applicable, code_of, with_remedies
from tfmem.job.target import Target
from tfmem.launch.cache import Entry
from tfmem.launch.launcher import Launcher
from tfmem.launch.progress import Progress
from tfmem.planning.model_limits import Limits
from tfmem.planning.model_trials import TrialRunner, fresh_trial
from tfmem.planning.subject import OUT_OF_MEMORY, Glance, Trial, Wanted


class _Labelled(Progress):
    def __init__(self, whole: Progress, subject: str) -> None:
        self._whole, self.subject = whole, subject

    def show(self, doing: str) -> None:
        self._whole.show(f"{self.subject}: {doing}")

    def note(self, message: str) -> None:
        self._whole.note(message)


class ModelSubject:
    def __init__(
        self, job: Job, lengths: Sequence[int], launcher: Launcher, cache: bool, label: str = ""
    ) -> None:
        self.job, self._lengths, self._launcher, self._cache = job, lengths, launcher, cache
        self._label = label or (f" on {job.target.card}" if job.target.card else "")
        self._as_run = job  # with the settings that the model has chosen for itself

    @contextmanager
    def _own_launcher(self) -> Iterator[Launcher]:
        model, shared = self.job.workload.model, self._launcher
        with Draft(shared.draft.destination.parent, f"plan-{model}") as draft:
            yield shared.beside(draft, _Labelled(shared.progress, model + self._label))

    def rows(self, wanted: Wanted) -> Iterator[Row]:
        for row in self._rows(wanted):
            # The optimizer is more than its name, so it stays the model's to give.
            chosen = {k: v for k, v in row.facts.compiled_with.items() if k != "optimizer"}
            left = tuple(name for name in self.job.workload.as_compiled if name not in chosen)
            workload = replace(self.job.workload, **chosen, as_compiled=left)
            self._as_run = replace(self.job, workload=workload)
            yield row

    def _rows(self, wanted: Wanted) -> Iterator[Row]:
        question = replace(wanted, rival=None), wanted.rival and wanted.rival.max_batch
        entry = Entry(self.job, self._launcher.progress, self._lengths, question)
        if rows := entry.fetch_record(list[Row]) if self._cache else None:
            yield from (replace(row, cached=True) for row in rows)
            return
        rows = []
        # A pool that has grown keeps its regions, so one process can only search a greedy one.
        greedy = replace(self.job, target=replace(self.job.target, memory_policy="greedy"))
        with self._own_launcher() as launcher, TrialRunner(greedy, launcher) as runner:
            if runner.room is None:
                raise UsageError(
                    "On the CPU, plan needs the size to stay within. Add one: --memory_limit=8GiB."
                )
            limits = Limits(self.job, runner, runner.room, launcher, wanted)
            for length in self._lengths:
                rows.append(limits.row(length))
                yield rows[-1]
        if not any(row.verdict.has("hook_failed") for row in rows):
            entry.store_record(runner.kind, rows)

    def glance(self, batch: int) -> Glance:
        return Glance(self.job.target.simulated_pool_bytes, self._lengths[0])

    def trial(self, batch: int, length: int) -> Trial:
        entry = Entry(self.job, self._launcher.progress, "trial", batch, length)
        if trial := entry.fetch_record(Trial) if self._cache else None:
            return trial
        with self._own_launcher() as launcher:
            if self.job.target.memory_policy == "growth" or self._as_run.workload.xla:
                trial = fresh_trial(self.job, launcher, batch, length)
            else:
                with TrialRunner(self.job, launcher) as runner:
                    trial = OUT_OF_MEMORY if runner.loaded.error else runner.trial(batch, length)
        if not trial.verdict.has("hook_failed"):
            entry.store_record("simulated", trial)
        return trial

    def on(self, target: Target) -> "ModelSubject":
        job = replace(self._as_run, target=target)
        return ModelSubject(job, self._lengths, self._launcher, self._cache)

    def open_remedies(self) -> list[str]:
        return applicable(self._as_run.workload, self.job.source, self.job.target.python)

    def with_remedies(self, names: Sequence[str], parts: int) -> "ModelSubject":
        job = replace(self.job, workload=with_remedies(self._as_run.workload, names, parts))
        label = f" with {', '.join(names)}"
        return ModelSubject(job, self._lengths, self._launcher, self._cache, label)

    def edits(self, names: Sequence[str], parts: int) -> list[Edit]:
        """A model has no file, and so they have no place."""
        codes = (code_of(name, self.job.source).format(parts=parts) for name in names)
        return [Edit(file="", line=0, code=code) for code in codes if self._is_on_torch]

    @property
    def _is_on_torch(self) -> bool:
        return self.job.workload.backend == "torch"
