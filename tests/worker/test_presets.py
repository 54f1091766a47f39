"""KerasHub's models, at tiny sizes: training, LoRA, quantisation and generation."""

import importlib.util
import json
import os
import subprocess
import sys
import textwrap

import pytest
from support import (
    ONE_OP_AT_A_TIME,
    assert_refused,
    details_of,
    finding_ids,
    large_requests,
    requested_peak,
    slow,
    tfmem_command,
)

import tfmem

LAYERS, HIDDEN, HEADS, KV_HEADS, VOCABULARY = 2, 256, 4, 2, 8000
SMALL = (
    f"num_hidden_layers={LAYERS},hidden_size={HIDDEN},num_attention_heads={HEADS},"
    f"num_key_value_heads={KV_HEADS},intermediate_size=512,vocab_size={VOCABULARY}"
)
FAMILIES = {
    "llama": ("--model=Llama-3.1-8B", f"--config_overrides={SMALL}"),
    "gemma": ("--model=google/gemma-2-2b-it", f"--config_overrides={SMALL},head_dim=64"),
    "qwen": ("--model=Qwen/Qwen3-8B", f"--config_overrides={SMALL},head_dim=64"),
    "mistral": ("--model=mistral_7b_en", f"--config_overrides={SMALL}"),
    "mixtral": ("--model=Mixtral-8x7B-v0.1", f"--config_overrides={SMALL},num_local_experts=4"),
}
LLAMA = FAMILIES["llama"]
VIT = {
    "model_type": "vit",
    **{"image_size": 64, "patch_size": 8, "num_channels": 3, "num_hidden_layers": 2},
    **{"hidden_size": 128, "num_attention_heads": 4, "intermediate_size": 256},
}


@pytest.fixture
def measure(once, hub):
    def run(*flags, env=ONE_OP_AT_A_TIME):
        return once("diagnose", *flags, env=hub | env)["runs"][0]

    return run


def assert_as_on_the_cpu(measure, *flags, freed_later=0):
    """One op at a time, it is within 5%. In any other order, the report gives the bound.

    Each device still has an order of its own, in which the CPU may free a tensor later.
    """
    card, real = (measure(*flags, "--noxla", f"--device={each}") for each in ("simulated", "cpu"))
    assert large_requests(card) == large_requests(real)
    assert 0.95 * (requested_peak(real) - freed_later) <= requested_peak(card)
    assert requested_peak(card) <= 1.05 * requested_peak(real)
    in_any_order = measure(*flags, "--noxla", "--device=cpu", env={})
    assert 0.9 < requested_peak(in_any_order) / requested_peak(card) < 1.5
    assert "by up to half" in details_of(card)
    [device] = card["devices"]
    assert device["peak"]["unattributed"] < 0.02 * device["peak_bytes"]
    assert "unreliable_simulation" not in finding_ids(card)
    return card


@pytest.mark.parametrize("family", ["llama", *slow("gemma", "qwen", "mistral", "mixtral")])
def test_a_language_model_asks_for_what_it_does_on_the_cpu(measure, family):
    # The CPU goes back through Mixtral's last experts before it is done with the logits' gradient.
    logits = 8 * 128 * VOCABULARY * 4 if family == "mixtral" else 0
    run = assert_as_on_the_cpu(measure, *FAMILIES[family], "--batch_size=8", freed_later=logits)
    assert run["workload"]["task"] == "causal_lm"


@pytest.mark.slow
def test_a_vision_transformer(measure, shared_folder):
    (shared_folder / "vit.json").write_text(json.dumps(VIT))
    assert_as_on_the_cpu(measure, f"--model={shared_folder}/vit.json", "--lora_rank=4")


def test_lora_on_quantized_weights(measure):
    plain = measure(*LLAMA, "--batch_size=8", "--noxla", "--device=simulated")
    run = measure(
        *LLAMA, "--batch_size=1", "--precision=bfloat16", "--lora_rank=4", "--quantize=int8"
    )
    # Keras gives each head of the query and of the value an A of its own, and all share one B.
    added = LAYERS * sum(HIDDEN * heads * 4 + 4 * HIDDEN // HEADS for heads in (HEADS, KV_HEADS))
    parameters = plain["workload"]["parameters"]
    assert run["weights"]["trainable_parameters"] == added
    assert run["workload"]["parameters"] == parameters + added
    assert run["weights"]["frozen_bytes"] == pytest.approx(parameters, rel=0.03)
    text = details_of(run)
    assert "are frozen" in text
    assert "quantizing" in text


def test_generation_shows_the_cache_and_the_prompts_logits(measure):
    run = measure(*LLAMA, "--mode=generate", "--batch_size=3", "--seq_length=200")
    [device] = run["devices"]
    assert device["kv_cache_bytes"] == 2 * LAYERS * KV_HEADS * (HIDDEN // HEADS) * 3 * 200 * 4
    assert device["kv_cache_copies"] >= 1.25
    assert "kv_cache_copies" in finding_ids(run)
    assert device["kv_cache_copies"] * device["kv_cache_bytes"] <= device["peak_bytes"]
    text = tfmem.load(run["capture_dir"]).details()
    assert "KV cache" in text
    assert "logits" in text


@pytest.mark.slow
def test_the_longest_context_fits_and_a_longer_one_does_not(once, hub):
    flags = (*LLAMA, "--mode=generate", "--card=4096MiB@8.0", "--batch_size=8")
    [row] = once("plan", *flags, env=hub)["plans"]
    assert row["max_batch"] > 8
    for length, status in ((row["max_length"], 0), (int(row["max_length"] * 1.05), 3)):
        line = (*flags, f"--seq_length={length}", "--memory_policy=greedy")
        once("diagnose", *line, status=status, env=hub)


def test_the_longest_context_can_be_the_models_own(once, hub):
    model = (LLAMA[0], f"{LLAMA[1]},num_hidden_layers=1,max_position_embeddings=48")
    flags = ("--mode=generate", "--seq_length=48", "--noxla", "--card=t4", "--memory_limit=64")
    [row] = once("plan", *model, *flags, env=hub)["plans"]
    assert (row["max_length"], row["max_length_batch"]) == (48, 1)
    # Without XLA, its loop ends on a token that the simulated card does not compute.
    assert [reason["id"] for reason in row["verdict_reasons"]] == ["uncomputed_values"]


def test_lora_and_its_kin_are_remedies(once, hub):
    flags = ("--card=2GiB@8.0", "--only_remedies=lora,bfloat16", "--noxla")
    plan = once("plan", *LLAMA, *flags, env=hub)
    found = {each["id"]: each for each in plan["remedies"]}
    assert found["bfloat16"]["max_batch"] > plan["plans"][0]["max_batch"]
    assert found["lora"]["peak_bytes"] < plan["plans"][0]["asked_peak_bytes"]
    assert "enable_lora" in found["lora"]["code"]


@pytest.mark.slow
def test_the_built_in_sizes_have_the_published_parameter_counts(hub):
    source = """
        import json, keras, keras_hub
        from tfmem.capture.workload import Workload
        from tfmem.job.configs import find_source
        from tfmem.job.language_models import PRESETS
        from tfmem.worker.models.preset_model import FromPreset
        counts = {}
        for name in PRESETS:
            subject = FromPreset(Workload(model=name, task="base"), find_source(name, True))
            with keras.StatelessScope(initialize_variables=False):
                built = subject.build().count_params()
            counts[name] = built, keras_hub.models.Backbone.presets[name]["metadata"]["params"]
        print(json.dumps(counts))
    """
    line = [sys.executable, "-c", textwrap.dedent(source)]
    output = subprocess.check_output(line, env=os.environ | hub, text=True)
    counts = json.loads(output.splitlines()[-1])
    assert {name: pair for name, pair in counts.items() if pair[0] != pair[1]} == {}


def test_without_the_extra_the_message_has_the_install_line(in_process):
    if importlib.util.find_spec("keras_hub"):
        pytest.skip("KerasHub is installed")
    status, _, error = in_process("diagnose", *LLAMA)
    assert_refused(status, error, "pip install '.[hub]'")


def test_a_preset_that_names_foreign_code_is_refused(hub, tmp_path):
    config = {"module": "os", "class_name": "system", "registered_name": "system", "config": {}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    finished = tfmem_command("diagnose", f"--model={tmp_path}", env=hub)
    assert_refused(finished.returncode, finished.stderr, "could run code")
