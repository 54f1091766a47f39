"""The limits of one model on one card: batches, token budgets and buckets."""

import functools
from collections.abc import Callable

from tfmem.capture.plans import AtBatch, Bucket, Row, with_headroom
from tfmem.job.checks import LONGEST_SEQUENCE, MOST_TOKENS
from tfmem.job.protocol import Job
from tfmem.launch.launcher import Launcher
from tfmem.planning.model_trials import TrialRunner, fresh_trial
from tfmem.planning.search import ROUGH, BatchSearch, fit_line
from tfmem.planning.subject import OUT_OF_MEMORY, WITHIN, Trial, Wanted
from tfmem.structs import replace
from tfmem.units import format_size

_BUCKETS = 8
_CONTEXT_WITHIN = 0.01


class Limits:
    """Finds the rows of one model on one card, with trials that share a process."""

    def __init__(
        self, job: Job, runner: TrialRunner, room: int, launcher: Launcher, wanted: Wanted
    ) -> None:
        self._job, self._runner, self._room, self._launcher = job, runner, room, launcher
        self._wanted, self._generates = wanted, job.workload.mode == "generate"
        self._grows = job.target.memory_policy == "growth" and runner.kind != "cpu"
        self._is_on_torch = job.workload.backend == "torch"  # whose pool is emptied for each trial
        self._grows &= not self._is_on_torch
        self._is_compiled = bool(runner.loaded.model.compiled_with.get("xla", job.workload.xla))
        self._longest: int | None = None
        self._tokens = 0  # that fitted at the last length, as a place to start

    def _search(self, run: Callable[[int], Trial], most: int, within: float = 0) -> BatchSearch:
        fixed = self._runner.fixed_bytes
        return BatchSearch(run=run, room=self._room, most=most, fixed=fixed, within=within)

    def row(self, length: int) -> Row:
        runner, wanted, row = self._runner, self._wanted, self._blank_row(length)
        if runner.loaded.error or runner.fixed_bytes > self._room:
            row.verdict = row.asked_verdict = OUT_OF_MEMORY.verdict
            row.at_batch = AtBatch(wanted.batch, row.verdict, None) if wanted.batch else None
            row.reason = self._what_alone_does_not_fit(length)
            return row
        # XLA compiles anew for each trial, so a remedy's search under it starts near and ends soon.
        near = wanted.rival.max_batch if wanted.rival and self._is_compiled else None
        trial = functools.partial(runner.trial, length=length)
        is_slow = near is not None or (self._is_compiled and row.gpus > 1)
        is_sharded = row.sharding != "replicate"  # whose table is rough, and has no token budget
        within = ROUGH if is_sharded and self._is_compiled else WITHIN * is_slow
        search = self._search(trial, MOST_TOKENS // length, within)
        largest = search.find(first=near or self._tokens // length // 2 or (8 if is_sharded else 2))
        midway = [batch for batch in search.needs if largest / 4 <= batch <= largest * 0.75]
        if largest > 1 and not midway and not search.within:
            search.try_batches(largest // 2)  # a line needs two points that are apart
        if row.compared_at:
            row.asked_peak_bytes = row.needed_bytes = search.need_at(row.compared_at)
        if largest and runner.kind != "simulated":
            seconds = trial(with_headroom(largest)).seconds
            row.samples_per_second = seconds and with_headroom(largest) * row.replicas / seconds
        row.fixed_bytes, row.per_sample_bytes = fit_line(search.needs, search.base) or (None, None)
        if not (wanted.rival or self._generates or is_sharded) and row.facts.takes_sequences:
            row.max_tokens = self._token_budget(search.fits * length, length)
        greedy, examines = search, self._is_compiled and runner.kind == "simulated"
        fresh = functools.cache(lambda batch: self._examine(batch, length, alone=is_sharded))
        # The shared process traces with open axes. XLA, or the user's code, may make another
        # program of fixed ones. Where the scratch of convolutions is in doubt, the sure batch
        # answers for that.
        may_differ = examines or (self._job.source.runs_users_code and runner.kind == "simulated")
        is_checked = may_differ and largest and not (wanted.rival or search.tried[largest].scratch)
        if largest and (self._grows or (is_checked and not fresh(largest).holds)):
            runner.stop()
            search = self._search(fresh, greedy.most, greedy.within)
            search.tried = {n: each for n, each in greedy.tried.items() if not each.holds}
            search.errors = greedy.errors
            search.find(first=greedy.fits)
            row.max_tokens = row.max_tokens and min(row.max_tokens, search.fits * length)
        elif examines:
            search.examine = fresh
        if self._is_on_torch:
            cramped = replace(self._job, target=self._job.target.with_largest_context)
            search.with_largest_context = lambda n: fresh_trial(cramped, self._launcher, n, length)
        search.is_compiled, self._tokens = self._is_compiled, search.fits * length
        if self._generates and not wanted.rival:
            row.max_length, row.max_length_batch = self._context(length), wanted.batch or 1
        search.fill_in(row, wanted.batch, is_rough=bool(wanted.rival))
        if wanted.batch:
            row.at_batch = AtBatch(wanted.batch, row.asked_verdict, row.needed_bytes)
        row.recommended_tokens = row.max_tokens and max(with_headroom(row.max_tokens), length)
        self._say_what_limits(row, search)
        if wanted.buckets and row.recommended_tokens:
            row.buckets = self._buckets(row.recommended_tokens, length)
        return row

    def _examine(self, batch: int, length: int, alone: bool) -> Trial:
        if alone:  # as each process that has compiled a sharded step holds gigabytes of the host
            self._runner.stop()
        return fresh_trial(self._job, self._launcher, batch, length)

    def _blank_row(self, length: int) -> Row:
        runner, target, wanted = self._runner, self._job.target, self._wanted
        device, simulated = runner.loaded.devices[0], runner.kind == "simulated"
        process, pool = device.process_bytes, device.pool_bytes or self._room
        return Row(
            model=self._job.workload.title,
            card=target.simulated_card.name if simulated else device.name,
            seq_length=length,
            compared_at=wanted.batch
            or (self._job.workload.batch_size if wanted.compares else None),
            kind=runner.kind,
            gpus=target.gpus,
            sharding=self._job.workload.sharding,
            memory_policy=None
            if runner.kind == "cpu" or self._is_on_torch
            else target.memory_policy,
            pool_bytes=self._room,
            memory_limit_bytes=self._room if target.limit else None,
            context_bytes=process - pool if process and process > pool else None,
            facts=runner.loaded.model,
            versions=runner.loaded.versions,
        )

    def _context(self, first: int) -> int:
        """The longest context that generates, to within 1%, and no longer than the model's own."""
        batch = self._wanted.batch or 1
        most = min(self._runner.loaded.model.positions or LONGEST_SEQUENCE, MOST_TOKENS // batch)
        run: Callable[[int, int], Trial] = self._runner.trial
        if self._grows:
            run = functools.partial(fresh_trial, self._job, self._launcher)
        if self._longest is None:
            search = self._search(lambda n: run(batch, max(n, 2)), most, _CONTEXT_WITHIN)
            self._longest = search.find(first)
        return self._longest

    def _token_budget(self, tokens: int, length: int) -> int | None:
        """The tokens that fit at any length up to this one.

        A token costs a/length + b + c x length, so it is most expensive at one end or the other.
        """
        if length == 1 or not tokens:
            return tokens
        shortest = functools.partial(self._runner.trial, length=1, may_be_invalid=True)
        return self._search(shortest, tokens).find(first=tokens) or None

    def _buckets(self, tokens: int, length: int) -> list[Bucket]:
        longest = sorted({-(-length * step // _BUCKETS) for step in range(1, _BUCKETS + 1)})
        if not self._grows:
            return [_bucket(self._runner, tokens, each) for each in longest]
        self._runner.stop()
        with TrialRunner(self._job, self._launcher) as growing:
            return [_bucket(growing, tokens, each) for each in longest]

    def _say_what_limits(self, row: Row, search: BatchSearch) -> None:
        if row.max_batch == search.most:
            row.limited_by, row.reason = "tfmem", f"tfmem tries at most {MOST_TOKENS:,} tokens."
        elif search.fails in search.errors:
            row.limited_by, row.reason = "op", search.errors[search.fails].error
        elif not row.max_batch:
            row.reason = self._what_alone_does_not_fit(row.seq_length)

    def _what_alone_does_not_fit(self, length: int) -> str:
        loaded, pool = self._runner.loaded, f"a pool of {format_size(self._room)}"
        weights = loaded.model.weight_bytes
        if weights and self._job.workload.sharding != "replicate":
            weights //= self._job.target.gpus
        if self._job.workload.quantize and loaded.error and loaded.model.optimizer_bytes is None:
            return f"The weights do not fit in {pool} while they are loaded and quantized."
        if weights is None or weights > self._room:
            return f"The weights alone do not fit in {pool}."
        if loaded.error or self._runner.fixed_bytes > self._room:
            return (
                f"The weights ({format_size(weights)}) fit in {pool}, but not with the "
                "optimizer's state."
            )
        training = loaded.model.optimizer_bytes is not None
        held = "weights and the optimizer's state" if training else "weights"
        sample = f" of {length:,} tokens" if loaded.model.takes_sequences else ""
        sample += ", with the gradients," if training else ""
        return (
            f"The {held} take {format_size(self._runner.fixed_bytes)} of {pool}, and one sample"
            f"{sample} does not fit in the rest."
        )


def _bucket(runner: TrialRunner, tokens: int, longest: int) -> Bucket:
    batch = max(1, tokens // longest)
    while batch and not runner.trial(batch, longest).holds:
        batch = min(with_headroom(batch), batch - 1)
    return Bucket(longest, batch)
