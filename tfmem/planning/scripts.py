"""A script or notebook as the subject of a plan. Each of its trials is a whole run."""

import functools
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from tfmem.capture.plans import AtBatch, Edit, Row
from tfmem.capture.scripts import ScriptFacts
from tfmem.errors import TfmemError
from tfmem.job.protocol import Job, Measurement
from tfmem.job.remedies import ACCUMULATION, REMEDIES
from tfmem.job.source import MOST_BATCH, Changes, Script
from tfmem.job.target import Target
from tfmem.job.versions import has_jax
from tfmem.planning.script_edits import edits_for
from tfmem.planning.script_trials import ScriptTrials
from tfmem.planning.search import BOLDEST_LEAP, BatchSearch, fit_line
from tfmem.planning.subject import WITHIN, Glance, Trial, Wanted
from tfmem.planning.varied_batches import VariedBatches
from tfmem.units import format_size

_FIRST_GUESS = 32
_NO_CHANGE = 0.02
_SURE_REACH = 0.9  # of the batch whose need would fill the pool
_NEED_FIT = {ACCUMULATION: "accumulate_gradients", "lighter_optimizer": "LeanAdafactor"}


class ScriptSubject:
    _measured: Measurement  # of the first run that ended well
    _facts: ScriptFacts

    def __init__(self, job: Job, trials: ScriptTrials) -> None:
        assert isinstance(job.source, Script)
        self.job, self._script, self._trials = job, job.source, trials
        self._varied: VariedBatches | None = None  # while its own largest batch is sought

    def trial(self, batch: int, length: int = 0, unbounded: bool = False) -> Trial:
        trial, measured = self._trials.run(self.job, batch, unbounded)
        if self._varied and trial.holds and measured and measured.script:
            self._varied.note(batch, measured.script)
        return trial

    def on(self, target: Target) -> "ScriptSubject":
        return ScriptSubject(replace(self.job, target=target), self._trials)

    def glance(self, batch: int) -> Glance:
        self._begin(search := self._new_search(), batch)
        optimizer = self._measured.model.optimizer_bytes or 0
        return Glance(search.room, 0, search.needs.get(batch), search.fixed, optimizer)

    def _new_search(self) -> BatchSearch:
        return BatchSearch(
            run=self.trial,
            size=functools.partial(self.trial, unbounded=True),
            room=self.job.target.simulated_pool_bytes,
            most=MOST_BATCH,
            within=WITHIN,
            at_once=2,
        )

    def rows(self, wanted: Wanted) -> Iterator[Row]:
        search = self._new_search()
        asked, rival, first = wanted.batch, wanted.rival, self._begin(search, wanted.batch)
        if self._measured.backend == "torch":
            search.with_largest_context = self.on(self.job.target.with_largest_context).trial
        goal = asked or (None if self._script.takes_batch else first)
        if rival:
            self._outdo(rival, search, search.need_at(asked or first))
        else:
            self._varied = VariedBatches(self._script, self.job.workload.model, self._cards)
            self._varied.note(first, self._facts)
            search.find()
            if other := self._varied.batch_to_settle_it():
                self.trial(other, unbounded=True)
            if goal and search.fits < goal < search.fails:
                search.try_batches(goal)
        row = self._row(search, asked, is_rough=rival is not None)
        if goal and not rival:
            row.at_batch = AtBatch(
                goal, search.verdict_at(goal, is_asked=True), search.need_at(goal)
            )
        if self._varied and (unvaried := self._varied.unvaried()):
            kept = f"The batch of {unvaried[0]} stayed as the script has it."
            row.reason = f"{row.reason} {kept}" if row.reason else kept
        if asked or wanted.compares:
            # With no batch to reach, remedies are compared at one that does not fit as it is.
            beyond = [batch for batch, need in search.needs.items() if need > search.room]
            row.compared_at = goal or max(beyond, default=min(2 * search.fails, search.most))
            row.is_goal, row.needed_bytes = bool(goal), search.need_at(row.compared_at)
        if asked and min(asked, search.most) <= row.max_batch:
            row.asked_peak_bytes = row.needed_bytes
        yield row

    def _begin(self, search: BatchSearch, batch: int | None) -> int:
        """Sizes a first batch, or if None the script's own, and returns which that was."""
        batch = batch or (_FIRST_GUESS if self._script.takes_batch else None)
        trial, measured = self._trials.run(self.job, batch, unbounded=True)
        facts = measured and measured.script
        if facts and facts.training.rebatched and not self._script.takes_batch:
            kept = (*self._script.kept_batches, *facts.training.rebatched)
            self._script = replace(self._script, kept_batches=kept)
            self.job = replace(self.job, source=self._script)
            return self._begin(search, batch)
        why = trial.error or "It needs more than any card has."
        if not trial.holds and batch and batch > _FIRST_GUESS:
            search.errors[batch] = trial._replace(error=why)
            return self._begin(search, max(batch // BOLDEST_LEAP, _FIRST_GUESS))
        if not (trial.holds and measured and facts):
            raise TfmemError(
                f"{self.job.workload.model} fails{f' at a batch of {batch}' if batch else ''}. "
                f"{why} See more with `tfmem run`."
            )
        self._measured, self._facts, search.is_compiled = measured, facts, measured.step_compiled
        told = measured.devices[0].limit_bytes or measured.memory_limit_bytes  # the script's too
        search.room = told or search.room
        search.fixed = facts.samples[-1].live_bytes if facts.samples else 0
        batch = batch or facts.batch_size
        if batch is None:
            return self._begin(search, _FIRST_GUESS)  # which explains that there is none to vary
        search.note(batch, trial)
        return batch

    def _outdo(self, rival: Row, search: BatchSearch, need: int | None) -> None:
        """Searches with a remedy, from what the search without it has shown."""
        before = rival.needed_bytes
        if need and before and abs(need / before - 1) < _NO_CHANGE and rival.max_batch:
            search.try_batches(rival.max_batch)
        # Another compiler lays memory out in another way, so it may come nearer to the pool.
        is_alike = rival.is_compiled == search.is_compiled and rival.model == self._title
        search.find(reach=rival.reach if is_alike else 1 - WITHIN / 2, rival=rival.max_batch)

    @property
    def _cards(self) -> int:
        return len(self._measured.devices)

    @property
    def _title(self) -> str:
        return replace(self.job.workload, backend=self._measured.backend).title

    def _row(self, search: BatchSearch, asked: int | None, is_rough: bool) -> Row:
        target, measured = self.job.target, self._measured
        row = Row(
            model=self._title,
            card=target.simulated_card.name,
            seq_length=0,
            kind="simulated",
            gpus=target.gpus,
            memory_policy=measured.memory_policy,
            pool_bytes=search.room,
            memory_limit_bytes=measured.memory_limit_bytes,
            context_bytes=target.simulated_context_bytes,
            facts=replace(measured.model, takes_sequences=False),
            versions=measured.versions,
            cached=self._trials.has_used_kept,
            fails_at=search.fails if search.fails <= search.most else None,
        )
        search.fill_in(row, asked, is_rough)
        row.gaps = [reason.clause for reason in row.verdict.gaps]
        if not search.is_compiled:  # under XLA, the need is no line
            line = fit_line(search.needs, search.base)
            row.fixed_bytes, row.per_sample_bytes = line or (None, None)
        if row.max_batch == MOST_BATCH:
            row.limited_by, row.reason = "tfmem", f"tfmem tries at most {MOST_BATCH:,}."
        elif row.max_batch == search.most:
            row.limited_by = "data"
            row.reason = "That is all of its data, so no larger batch was tried."
        elif search.fails in search.errors:
            row.limited_by, row.reason = "op", search.errors[search.fails].error
        elif not row.max_batch:
            pool = format_size(search.room)
            row.reason = f"One sample does not fit in a pool of {pool}. See why with `tfmem run`."
        elif measured.backend == "torch" and not is_rough and search.reach < _SURE_REACH:
            row.reason = "Larger ones failed from fragmentation. Try --expandable_segments."
        elif not (search.is_compiled or is_rough) and search.reach < _SURE_REACH:
            row.reason = (
                "Larger ones failed with room to spare, from fragmentation or TensorFlow's "
                "swapping to the host. That depends on the order of ops, so the limit can move "
                "between runs."
            )
        return row

    def open_remedies(self) -> list[str]:
        measured, changes, training = self._measured, self._script.changes, self._facts.training
        trains, on_jax = self._facts.steps, measured.backend == "jax"
        on_torch = measured.backend == "torch"
        on_keras_3 = training.fits and "tf-keras" not in measured.versions
        open_to = {
            "expandable_segments": on_torch and not changes.expandable_segments,
            "xla": not (measured.step_compiled or on_torch)
            and (training.fits or training.functions),
            "noxla": measured.step_compiled and not on_jax,
            "tensorflow": on_keras_3 and (on_jax or on_torch),
            "jax": on_keras_3 and not on_jax and has_jax(self.job.target.python),
            "mixed_precision": training.may_be_mixed and not changes.mixed_precision,
            ACCUMULATION: trains and changes.gradient_accumulation == 1,
            "recompute": trains and not changes.recompute,
            "lighter_optimizer": trains and not changes.lighter_optimizer,
        }
        if on_torch:  # where a remedy that the script has no place for is not offered
            open_to[ACCUMULATION] = open_to[ACCUMULATION] and training.may_accumulate
            open_to["lighter_optimizer"] = open_to["lighter_optimizer"] and training.may_be_lighter
            open_to["recompute"] = (
                open_to["recompute"] and training.may_recompute and not training.fits
            )
        return [name for name in REMEDIES if open_to.get(name)]

    def with_remedies(self, names: Sequence[str], parts: int) -> "ScriptSubject":
        changes = self._script.changes
        for name in names:
            if name in _NEED_FIT and not (
                self._facts.training.fits or self._measured.backend == "torch"
            ):
                raise TfmemError(
                    f"It needs `fit`. In a loop of your own, use tfmem.remedies.{_NEED_FIT[name]}."
                )
            flag, value = REMEDIES[name].setting(parts)
            assert flag in Changes.__struct_fields__
            changes = replace(changes, **{flag: value})
        source = replace(self._script, changes=changes)
        return ScriptSubject(replace(self.job, source=source), self._trials)

    def edits(self, names: Sequence[str], parts: int) -> list[Edit]:
        return edits_for(self._facts, names, parts)
