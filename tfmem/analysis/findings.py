"""Findings: sentences drawn from a capture's numbers by rules that know no model's name."""

import math
from collections.abc import Callable, Iterator

from tfmem.analysis import (
    card_findings,
    cause_findings,
    peak_findings,
    pool_findings,
    script_findings,
    torch_findings,
)
from tfmem.analysis.finding import Finding
from tfmem.analysis.groups import failed_apart_from_the_peak, telling_device
from tfmem.analysis.verdict import uncomputed_values, unmeasured_children, verdict_of
from tfmem.capture.records import Capture


def unreliable_simulation(capture: Capture) -> Iterator[Finding]:
    if capture.invented_ops:
        reason = uncomputed_values(capture.invented_ops, capture.backend)
        text = f"Do not trust these figures: {reason.clause}. {reason.advice}"
        yield Finding("unreliable_simulation", text, math.inf)


def stopped_early(capture: Capture) -> Iterator[Finding]:
    ids = ("script_failed", "ended_early", "not_reached", "steps_asked")
    for reason in [each for each in verdict_of(capture).reasons if each.id in ids][:1]:
        text = f"This does not show that the script fits: {reason.clause}. {reason.advice}"
        yield Finding("stopped_early", text.strip(), math.inf)


def unmeasured_process(capture: Capture) -> Iterator[Finding]:
    if capture.script and (count := capture.script.unmeasured_processes):
        yield Finding("unmeasured_process", unmeasured_children(count).text, math.inf)


# Each is named for the id of the findings that it makes. Of two that weigh the same, the earlier
# is shown first.
RULES: list[Callable[[Capture], Iterator[Finding]]] = [
    unreliable_simulation,
    *cause_findings.RULES,
    torch_findings.graph_kept,
    torch_findings.gradients_in_inference,
    pool_findings.fragmentation,
    pool_findings.greedy_preallocation,
    pool_findings.memory_limit,
    pool_findings.other_processes,
    card_findings.replicas,
    card_findings.uneven_cards,
    pool_findings.swapped_to_host,
    pool_findings.autotuning,
    peak_findings.shared_layers,
    peak_findings.vocabulary_logits,
    peak_findings.attention_quadratic,
    peak_findings.optimizer_state,
    peak_findings.kv_cache_copies,
    peak_findings.allocator_slack,
    peak_findings.before_the_trace,
    peak_findings.batch_norm_unfused,
    stopped_early,
    unmeasured_process,
    script_findings.tensorflow_holds_card,
    script_findings.leak,
    script_findings.reference_cycle,
    script_findings.retracing,
    script_findings.input_copied_to_device,
    script_findings.models_kept,
    script_findings.predict_accumulates,
    script_findings.eager_inference,
    script_findings.xla_recompiles,
    script_findings.growth_dropped,
    script_findings.pool_kept,
    script_findings.checkpoints_save_nothing,
]


# Each of these says why the peak is as high as it is, and has a fix other than a smaller batch.
_CAUSES = {
    *(rule.__name__ for rule in cause_findings.RULES),
    *("leak", "models_kept", "predict_accumulates", "eager_inference", "input_copied_to_device"),
    *("checkpoints_save_nothing", "batch_norm_unfused", "uneven_cards"),
    *("graph_kept", "gradients_in_inference", "reference_cycle"),
}


def main_cause(capture: Capture, found: list[Finding]) -> Finding | None:
    """Of its findings, the one that would save most, if that is much."""
    least = telling_device(capture).peak_bytes / 5
    causes = (each for each in found if each.id in _CAUSES and each.weight >= least)
    return None if failed_apart_from_the_peak(capture) else next(causes, None)


def find(capture: Capture) -> list[Finding]:
    """What matters in this capture, most important first."""
    found = [finding for rule in RULES for finding in rule(capture)] if capture.devices else []
    return sorted(found, key=lambda finding: -finding.weight)
