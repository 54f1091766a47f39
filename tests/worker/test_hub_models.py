"""Each tested architecture, task and option, at a small size."""

import json

import pytest
from support import TINY, TINY_ALBERT, details_of, finding_ids, slow

ENCODER = {"num_hidden_layers": 1, "hidden_size": 128, "num_attention_heads": 4, "vocab_size": 999}
T5 = {"num_layers": 1, "d_model": 128, "d_ff": 256, "num_heads": 2, "vocab_size": 999}
CASES = {
    "roberta": (ENCODER, "--task=question_answering", "--optimizer=adamw"),
    "distilbert": (
        {"n_layers": 1, "dim": 128, "n_heads": 4, "vocab_size": 999},
        "--task=base",
        "--optimizer=sgd",
    ),
    "gpt2": (
        {"n_layer": 1, "n_embd": 128, "n_head": 4, "vocab_size": 999},
        "--task=causal_lm",
        "--precision=mixed_bfloat16",
        "--card=a100-40gb",
    ),
    "t5": (T5, "--task=seq2seq", "--target_length=29", "--optimizer=adafactor"),
}
MASKED_LM = ("--model=bert-base-multilingual-uncased", "--task=masked_lm")


def assert_attributed(run):
    [device] = run["devices"]
    assert sum(device["peak"].values()) == device["peak_bytes"]
    assert device["peak"]["unattributed"] < 0.02 * device["peak_bytes"]
    assert device["peak"]["weights"] >= 4 * run["workload"]["parameters"]
    assert device["peak"]["activations"] > 0
    assert {"embeddings", "attention", "feed-forward"} <= device["blocks"].keys()
    assert "unreliable_simulation" not in finding_ids(run)


@pytest.mark.parametrize("model_type", ["t5", *slow("roberta", "distilbert", "gpt2")])
def test_the_peak_is_attributed(diagnose, tmp_path, model_type):
    config, *flags = CASES[model_type]
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type, **config}))
    assert_attributed(diagnose(f"--model={tmp_path}", *flags))


@pytest.mark.slow
def test_mt5_is_built_in(diagnose):
    overrides = "--config_overrides=num_layers=1,num_decoder_layers=1,vocab_size=999"
    assert_attributed(diagnose("--model=mt5-small", "--task=seq2seq", overrides))


@pytest.mark.slow
def test_a_large_vocabulary_raises_its_finding_and_a_small_one_does_not(diagnose):
    flags = (*MASKED_LM, "--precision=mixed_float16")
    large = diagnose(*flags, f"--config_overrides={TINY}")
    small = diagnose(*MASKED_LM, "--config_overrides=num_hidden_layers=1,vocab_size=1000")
    assert_attributed(large)
    [text] = [each["text"] for each in large["findings"] if each["id"] == "vocabulary_logits"]
    assert "105,879-word" in text
    assert "% of the peak" in text
    assert "vocabulary_logits" not in finding_ids(small)


def test_a_shared_layer_has_its_weights_once_and_its_activations_for_each_use(albert):
    assert_attributed(albert)
    layers = {layer["path"].rpartition(", ")[2]: layer for layer in albert["devices"][0]["layers"]}
    assert layers["each use"]["count"] == 12
    assert "weights" not in layers["each use"]["peak"]
    assert layers["once"]["peak"]["weights"] == pytest.approx(4 * 7_087_872, rel=0.02)


def test_the_buffer_of_a_compiled_step_is_looked_into(diagnose):
    run = diagnose(*TINY_ALBERT, "--xla")
    [device] = run["devices"]
    assert sum(device["peak"].values()) == device["peak_bytes"]
    assert device["peak"]["activations"] > device["peak_bytes"] / 4
    text = details_of(run)
    assert "XLA compiled the whole step" in text
    assert "no fixed order" not in text


def save_small_albert(folder):
    import transformers

    config = transformers.AlbertConfig(
        hidden_size=64, num_attention_heads=2, intermediate_size=64, vocab_size=100
    )
    model = transformers.TFAlbertForSequenceClassification(config)
    model.build_in_name_scope()
    model.save_pretrained(folder, safe_serialization=True)
    return model.num_parameters()


def test_pretrained_weights_load_from_safetensors(diagnose, on_card, tmp_path):
    parameters = on_card(save_small_albert, tmp_path, count=0)
    run = diagnose(f"--model={tmp_path}", "--pretrained", "--mode=infer")
    assert run["workload"]["parameters"] == parameters
    assert run["devices"][0]["phases"].keys() == {"load", "inference"}


def test_generation_with_transformers(diagnose, shared_folder):
    config = {"model_type": "gpt2", "n_layer": 2, "n_embd": 64, "n_head": 4, "vocab_size": 5000}
    (shared_folder / "gpt2.json").write_text(json.dumps(config))
    run = diagnose(f"--model={shared_folder}/gpt2.json", "--mode=generate", "--seq_length=50")
    # The last token is never fed back, so the cache has one fewer.
    assert run["devices"][0]["kv_cache_bytes"] == 2 * 2 * 64 * 16 * 49 * 4
    assert run["devices"][0]["prompt_logits_bytes"] >= 16 * 46 * 5000 * 4
