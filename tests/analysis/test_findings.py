"""Findings and comparisons, on small made-up captures."""

import pytest
from support import flowing, made_up, saved, tensor

import tfmem
from tfmem.analysis.comparison import explain_difference
from tfmem.analysis.findings import find
from tfmem.capture.records import Failure, SharedLayer
from tfmem.units import GIB, MIB

BULK = tensor("activations", 12000, block="feed-forward")  # leaves little of the pool idle
SHARED = [SharedLayer(path="layer", uses=12, weight_bytes=27 * MIB)]


def texts(capture):
    return {finding.id: finding.text for finding in find(capture)}


def test_a_full_card_of_ordinary_activations_has_no_finding():
    assert texts(made_up(BULK)) == {}


def test_an_idle_pool():
    assert "90% of it is idle" in texts(made_up(tensor("weights", 1536)))["greedy_preallocation"]


@pytest.mark.parametrize(("mib", "raised"), [(3000, True), (100, False)])
def test_rules_speak_only_where_it_matters(mib, raised):
    scores = tensor("activations", mib, block="attention", shape=(16, 12, 128, 128))
    logits = tensor("activations", mib, block="head", shape=(16, 128, 50000))
    slots = {"optimizer_bytes": mib * MIB, "weight_bytes": mib * MIB // 2}
    cases = {
        "attention_quadratic": made_up(BULK, scores),
        "vocabulary_logits": made_up(BULK, logits, model={"vocab_size": 50000}),
        "optimizer_state": made_up(BULK, tensor("optimizer", mib), model=slots),
    }
    for name, capture in cases.items():
        assert ("2.9 GiB (20% of the peak)" in texts(capture).get(name, "")) == raised
        assert (name in texts(capture)) == raised


def test_a_name_raises_nothing_and_sharing_does():
    kept = tensor("activations", 12000, layer="layer/use 2/ffn")
    facts = {"shared_layers": SHARED, "embedding_size": 128, "hidden_size": 768}
    assert texts(made_up(BULK, title="albert-base-v2")) == {}
    assert "Factorised embeddings" in texts(made_up(kept, model=facts))["shared_layers"]


@pytest.mark.parametrize(("request_gib", "raised"), [(2, True), (4, False)])
def test_fragmentation_is_enough_room_in_pieces(request_gib, raised):
    failure = Failure(
        phase="training", message="", requested_bytes=request_gib * GIB, in_use_bytes=12 * GIB
    )
    capture = made_up(BULK, outcome="out_of_memory", failure=failure)
    assert ("fragmentation" in texts(capture)) == raised


def test_doubt_comes_before_everything():
    capture = made_up(tensor("weights", 100), invented_ops=["Where_3"])
    assert find(capture)[0].id == "unreliable_simulation"


def test_a_comparison_names_what_accounts_for_the_difference():
    wide = made_up(
        tensor("weights", 200),
        tensor("activations", 13000, block="feed-forward"),
        title="wide",
        model={"parameters": 59 * 10**6, "hidden_size": 2048, "shared_layers": SHARED},
    )
    deep = made_up(
        tensor("weights", 4296),
        tensor("activations", 6856, block="feed-forward"),
        title="deep",
        model={"parameters": 335 * 10**6, "hidden_size": 1024},
    )
    text = explain_difference([deep, wide])
    assert text.startswith("wide peaks 2,048 MiB higher than deep though it has fewer parameters")
    assert "6,144 MiB more on feed-forward activations and 4,096 MiB less on weights" in text
    assert "wider (2,048 to 1,024)" in text


def test_what_was_not_counted_is_not_shown_as_a_count(tmp_path):
    model = {"weight_bytes": GIB, "trainable_bytes": MIB, "kv_cache_bytes": MIB}
    capture = made_up(BULK, model=model, device={"most_held": {"kv_cache": 0}})
    report = tfmem.load(saved(capture, tmp_path / "capture"))
    [device] = report.to_dict()["runs"][0]["devices"]
    assert (device["kv_cache_copies"], device["prompt_logits_bytes"]) == (None, None)
    assert "logits unknown" in flowing(report.details())
    assert "1.0 MiB trainable" in flowing(report.details())
