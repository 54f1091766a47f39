"""Scripts and models on PyTorch, on the simulated card."""

import importlib.util
import json
import pickle
import re
from pathlib import Path

import pytest
from support import (
    ROOT,
    SCRIPTS,
    TINY,
    asked_for,
    assert_one_screen,
    assert_refused,
    cards_of,
    details_of,
    finding_ids,
    flowing,
    json_of,
    slow,
    tfmem_command,
)

import tfmem
from benchmarks.shortening.comparison import compare
from benchmarks.shortening.grammar import generate
from tfmem.device.cards import find_card
from tfmem.simulator.environment import simulated_environment
from tfmem.units import GIB, MIB

BLOCKS = SCRIPTS / "torch_blocks.py"
WEIGHTS = 4 * 4 * (2 * 512 * 4096 + 4096 + 512)
WIDE = 32 * 128 * 4096 * 4  # the bytes of a block's inner activation
BERT = ("--model=bert-base-uncased", f"--config_overrides={TINY}", "--backend=torch")


@pytest.fixture
def measure(tmp_path, with_torch):
    """Gives the run, and what the script printed."""

    def run(*line, status=0, **env):
        finished = tfmem_command("run", "--json", *line, cwd=tmp_path, env=with_torch | env)
        return json_of(finished, status)["runs"][0], finished.stderr

    return run


@pytest.fixture
def on_torch(run_source, with_torch):
    return lambda source, *flags: run_source(
        source, "--json", "--card=l4", *flags, "train.py", env=with_torch
    )


@pytest.fixture
def blocks(once, with_torch):
    return lambda *words, flags=(): once(
        "run", "--card=l4", *flags, BLOCKS, *words, env=with_torch
    )["runs"][0]


def peak(run, category=None):
    device = run["devices"][0]
    return device["peak"][category] if category else device["peak_bytes"]


def test_gpt2_gives_a_physical_cards_figures(measure):
    """The readings are those of benchmarks/accuracy/pytorch.csv."""
    run, printed = measure(
        "--card=rtx-a6000", ROOT / "benchmarks/accuracy/replays/gpt2_torch.py", 4
    )
    [device] = run["devices"]
    assert f"{device['peak_bytes']} {device['pool_bytes']}" in printed
    assert device["peak_bytes"] == pytest.approx(8_846_374_400, rel=0.01)
    assert device["pool_bytes"] == pytest.approx(9_598_664_704, rel=0.01)
    assert (run["backend"], run["verdict"], peak(run, "unattributed")) == ("torch", "fits", 0)


def test_a_card_has_the_threads_by_which_a_reductions_workspace_is_sized(on_torch):
    source = """
        import torch
        print("THREADS", torch.cuda.get_device_properties(0).max_threads_per_multi_processor)
        torch.ones(6304, 3072, device="cuda").sum(0)
    """
    assert "THREADS 1536" in on_torch(source).stderr


def test_a_loop_is_shortened_and_its_peak_has_categories_modules_and_lines(blocks):
    run = blocks()
    [card], [phase] = cards_of(run), (e for e in run["script"]["phases"] if e["kind"] == "training")
    assert (run["verdict"], phase["shortened"], run["script"]["steps"] < 200) == (
        "fits",
        True,
        True,
    )
    assert (asked_for(card, "weights"), asked_for(card, "optimizer")) == (WEIGHTS, 2 * WEIGHTS)
    assert asked_for(card, "activations") == pytest.approx(8 * WIDE, rel=0.15)
    assert sum(card.peak.values()) == card.peak_bytes
    assert card.peak["unattributed"] == 0
    made = {(each.layer, each.shape) for each in card.tensors if each.category == "activations"}
    assert ("layer.0/up", (32 * 128, 4096)) in made
    assert (
        "x = layer(x)" in BLOCKS.read_text().splitlines()[run["devices"][0]["lines"][0]["line"] - 1]
    )
    assert_one_screen(str(tfmem.load(run["capture_dir"])))
    assert re.search("reserved.* is fragmentation.*snapshot.pickle", details_of(run))


def test_report_reads_a_snapshot_and_runs_nothing_in_one(blocks, tmp_path, in_process):
    run = blocks()
    snapshot = pickle.loads(Path(run["capture_dir"], "snapshot.pickle").read_bytes())
    del snapshot["tfmem"]
    (tmp_path / "own.pickle").write_bytes(pickle.dumps(snapshot))
    [read] = json.loads(in_process("report", "--json", "own.pickle")[1])["runs"]
    assert (read["verdict"], peak(read)) == ("unknown", pytest.approx(peak(run), rel=0.01))
    assert peak(read, "optimizer") == peak(run, "optimizer")
    for content in (pickle.dumps(Path("made").mkdir), pickle.dumps([1]), b"\x80\x04K"):
        (tmp_path / "bad.pickle").write_bytes(content)
        status, _, error = in_process("report", "bad.pickle")
        assert_refused(status, error, "not a memory snapshot")


def test_an_oom_says_what_it_needed_and_a_near_miss_is_unknown(blocks, measure):
    need = peak(blocks())
    run, _ = measure("--card=l4", "--memory_limit=512", BLOCKS, status=3)
    assert run["devices"][0]["needed"]["peak_bytes"] == pytest.approx(need, rel=0.01)
    asked, live = (run["failure"][name] / MIB for name in ("requested_bytes", "in_use_bytes"))
    is_oldest = run["versions"]["torch"].startswith("2.10.")  # where an earlier request fails
    assert asked * MIB == (20 * MIB if is_oldest else WIDE)
    assert live + asked > 480
    for figure in (f"allocate {asked:.2f} MiB", f"{live:.2f} MiB is allocated"):
        assert figure in run["script"]["error"]["text"]
    near, _ = measure(f"--card={need // MIB + 800}MiB@8.9", BLOCKS)
    assert [each["id"] for each in near["verdict_reasons"]] == ["context_size"]


def test_each_remedy_applies_to_a_script_as_it_is(blocks):
    plain = blocks()
    flags = ("--mixed_precision", "--recompute", "--lighter_optimizer", "--expandable_segments")
    changed = blocks(flags=(*flags, "--batch_size=64"))
    assert changed["verdict"] == "fits"
    assert peak(changed, "optimizer") < peak(plain, "optimizer") / 100
    assert max(each.shape[0] for each in cards_of(changed)[0].tensors if each.shape) == 64 * 128
    assert peak(changed) < 0.6 * peak(plain)


def test_a_copy_of_a_treated_model_runs_its_own_weights_and_any_optimizer_is_lightened(on_torch):
    source = """
        import copy, gc, torch
        from tfmem.remedies.pytorch import autocast, lighten_optimizer, recompute
        model = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(9))).cuda()
        recompute(model), autocast(model)
        twin = copy.deepcopy(model)
        optimizer = torch.optim.Rprop(twin.parameters())
        schedule = torch.optim.lr_scheduler.LinearLR(optimizer)
        lighten_optimizer(optimizer)
        twin(torch.ones(4, 8).cuda()).sum().backward()
        assert all(each.grad is None for each in model.parameters())
        assert all(each.grad is not None for each in twin.parameters())
        optimizer.step(), schedule.step()
        assert "row_var" in optimizer.state[twin[0].weight]
        blocks = torch.nn.Sequential(*(torch.nn.Sequential(each) for each in model))
        seen = set()
        blocks[0].register_forward_hook(lambda _, x, y: seen.add((y.device.index, y.dtype)))
        wrapped = torch.nn.DataParallel(blocks)
        recompute(wrapped), autocast(wrapped)
        for each in (wrapped, torch.nn.DataParallel(twin)):
            each(torch.ones(4, 8).cuda()).sum().backward()
        gc.disable()
        live = torch.cuda.memory_allocated(1)
        wrapped(torch.ones(4, 8).cuda()).sum().backward()
        assert torch.cuda.memory_allocated(1) == live
        assert seen == {(0, torch.bfloat16), (1, torch.bfloat16)}
    """
    [run] = json_of(finished := on_torch(source, "--gpus=2"))["runs"]
    assert (run["verdict"], run["verdict_reasons"]) == ("fits", [])
    assert "starting PyTorch" in finished.stderr  # though it is not the first name on its line


def test_gradients_in_inference_and_a_kept_graph_are_named(blocks):
    assert {"gradients_in_inference", "graph_kept"}.isdisjoint(finding_ids(blocks()))
    found = {each["id"]: each["text"] for each in blocks("evaluate", "keep")["findings"]}
    assert "torch.no_grad" in found["gradients_in_inference"]
    assert "`kept` keeps a tensor from each step at torch_blocks.py" in found["graph_kept"]


def test_torch_compile_sees_none_of_the_hooks(blocks):
    run = blocks("compile")
    assert (run["verdict"], run["verdict_reasons"]) == ("fits", [])
    assert peak(run, "optimizer") == peak(blocks(), "optimizer")
    assert peak(run, "activations") > 4 * WIDE


@pytest.mark.parametrize(("way", "share"), [("fsdp", 4), ("ddp", 1)])
def test_several_cards_are_measured_as_rank_0(blocks, way, share):
    run = blocks(way, flags=("--gpus=4",))
    assert (run["verdict"], len(run["devices"])) == ("fits", 4)
    assert "measured as rank 0 of 4" in flowing(str(tfmem.load(run["capture_dir"])))
    assert asked_for(cards_of(run)[3], "optimizer") == pytest.approx(2 * WEIGHTS / share, rel=0.01)
    assert run["devices"][0]["collective_bytes"] >= WEIGHTS / 4


def test_what_rests_on_uncomputed_values_is_named_and_counting_is_not(on_torch):
    source = """\
        import torch, torchvision
        y = torch.nn.Linear(4, 4).cuda()(torch.ones(9, 4, device="cuda"))
        print(y, y.sum().item(), 100 * (y > 0).sum().item() / 36, y.argmax(1).tolist())
        torch.ones((y > 0).sum().item() + 1)
        y[y > 0]
        torch.nonzero(y.detach().cpu())
        y[: max((y > 0).sum(0).tolist()[0], 1)]
        torch.ones(int(y.argmax()))
        y.detach().unique()
        torchvision.ops.nms(y.detach(), y.detach()[:, 0], 0.5)
        least, score = 0, (y > 0).sum()
        best = max(least, score)
        worst = min(score, least)
        torch.ones(best)
        torch.ones(worst)
    """
    [run] = json_of(on_torch(source))["runs"]
    assert [each["id"] for each in run["verdict_reasons"]] == ["uncomputed_values"]
    places = tfmem.load(run["capture_dir"])._runs[0].capture.invented_ops
    assert {int(re.search(r"line (\d+)", each)[1]) for each in places} == {*range(4, 11), 14, 15}


def test_a_count_that_is_kept_on_the_card_is_moved_on(on_torch):
    source = """
        import torch
        model, count = torch.nn.Linear(4, 4).cuda(), torch.zeros((), dtype=torch.int64).cuda()
        for _ in range(10**5):
            count += 1
            model(torch.ones(4, device="cuda")).sum().backward()
            torch.empty(int(count) // 1000, 2**18, device="cuda")
    """
    [run] = json_of(on_torch(source))["runs"]
    assert (run["verdict"], run["script"]["steps"] < 2000) == ("fits", True)
    assert 100 * MIB <= peak(run) <= 120 * MIB


def test_loops_over_layers_and_positions_are_not_shortened(on_torch):
    source = """
        import torch
        layers = [torch.nn.Linear(256, 256, bias=False).cuda() for _ in range(90)]
        cell = torch.nn.RNNCell(256, 256).cuda()
        optimizer = torch.optim.Adam([each.weight for each in layers])
        for _ in range(2):
            x = torch.ones(1024, 256, device="cuda")
            for n in range(len(layers)):
                x = layers[n](x)
            for n in range(300):
                x = cell(x, x)
            for part in range(1):
                x.sum().backward()
            optimizer.step()
        print(f"SLOTS {len(optimizer.state)}\\n", end="")
    """
    finished = on_torch(source)
    [run] = json_of(finished)["runs"]
    assert "SLOTS 90" in finished.stderr
    kinds = {each["where"]: each["kind"] for each in run["script"]["phases"]}
    assert kinds["train.py, line 12"] == "training"
    assert not any(each["shortened"] for each in run["script"]["phases"])
    assert (run["verdict"], finding_ids(run)) == ("fits", [])


@pytest.mark.parametrize("every", [1, 3])
def test_a_text_that_grows_is_generated_whole_after_shorter_ones(on_torch, every):
    source = f"""
        import torch
        model = torch.nn.Sequential(torch.nn.Embedding(10, 8), torch.nn.Linear(8, 2**18)).cuda()
        def generate(count):
            text = torch.zeros(1, 1, dtype=torch.long, device="cuda")
            for step in range(count * {every}):
                word = model(text)[:, -1].argmax(-1, keepdim=True)
                text = torch.cat([text, word[:, : (step % {every} + 1) // {every}]], 1)
        torch.set_grad_enabled(False)
        for count in (40, 40, 120):
            generate(count)
    """
    [run] = json_of(on_torch(source))["runs"]
    assert run["verdict"] == "fits"
    assert peak(run) > 120 * 2**18 * 4  # the logits of the whole text


def test_epochs_that_are_slow_to_start_are_not_waited_for(on_torch):
    source = """
        import time, torch
        model = torch.nn.Linear(8, 8).cuda()
        optimizer = torch.optim.SGD(model.parameters())
        for epoch in range(90):
            time.sleep(0.4)
            print(f"EPOCH {epoch}\\n", end="")
            for _ in range(20):
                model(torch.ones(4, 8, device="cuda")).sum().backward()
                optimizer.step()
    """
    finished = on_torch(source, "--timeout=120")
    assert json_of(finished)["runs"][0]["verdict"] == "fits"
    assert "EPOCH 89" in finished.stderr
    assert finished.stderr.count("EPOCH") < 32


def test_tensorflow_can_read_the_data_for_keras(on_torch):
    source = """
        import os; os.environ["KERAS_BACKEND"] = "torch"
        import keras, numpy as np, tensorflow as tf
        model = keras.Sequential([keras.Input([8]), keras.layers.Dense(8)])
        model.compile("sgd", "mse")
        x = np.ones((64, 8), "float32")
        model.fit(tf.data.Dataset.from_tensor_slices((x, x)).batch(16), verbose=0)
    """
    [run] = json_of(on_torch(source))["runs"]
    assert (run["verdict"], run["script"]["steps"]) == ("fits", 4)
    assert run["devices"][0]["context_bytes"] < 400 * MIB  # as Keras turns its growth on


def test_a_greedy_tensorflow_beside_it_is_named(on_torch):
    source = """
        import tensorflow as tf, torch
        model = torch.nn.Linear(8, 8).cuda()
        for x in tf.data.Dataset.from_tensor_slices([[1.0] * 8] * 4).batch(2).as_numpy_iterator():
            model(torch.tensor(x).cuda()).sum().backward()
    """
    [run] = json_of(on_torch(source))["runs"]
    [reason] = run["verdict_reasons"]
    assert (reason["id"], "PyTorch" in reason["text"]) == ("tensorflow_takes_card", True)
    assert "tensorflow_holds_card" in finding_ids(run)


def test_a_large_model_takes_little_of_the_host(on_torch):
    source = """
        import resource, torch
        model = torch.nn.Sequential(*(torch.nn.Linear(8192, 8192) for _ in range(32)))
        for each in model:
            each.weight.data.normal_(0, 0.02)
        model.bfloat16().cuda()
        print(f"HOST {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024}\\n", end="")
    """
    finished = on_torch(source)
    assert peak(json_of(finished)["runs"][0], "weights") == pytest.approx(4 * GIB, rel=0.01)
    assert int(re.search(r"HOST (\d+)", finished.stderr)[1]) < 1.5 * GIB


def test_the_trainer_is_shortened_to_its_longest_batch_and_its_evaluation(measure):
    run, printed = measure("--card=l4", "--mixed_precision", SCRIPTS / "with_trainer.py")
    assert (run["verdict"], run["verdict_reasons"]) == ("fits", [])
    assert "EVALUATED 10000" in printed
    assert "GENERATED [2, 64]" in printed
    assert run["script"]["steps"] < 50
    tensors = cards_of(run)[0].tensors
    assert (8 * 512, 8000) in [each.shape for each in tensors]
    assert "bfloat16" in [each.dtype for each in tensors]
    assert finding_ids(run) == ["vocabulary_logits"]


def test_a_token_budget_gets_its_share_of_skipped_batches_and_its_safe_size(
    measure, once, with_torch
):
    line = ("--card=t4", "--memory_limit=2048", SCRIPTS / "token_budget.py")
    run, _ = measure(*line, 32768, status=3)
    assert "cost it 30 steps (25% of the batches)" in run["verdict_reasons"][0]["text"]
    [row] = once("plan", *line, "{batch}", env=with_torch)["plans"]
    a_token = 4 * 16 * 512 * 4  # four matrices of scores are live in the longest batch
    assert (row["verdict"], row["max_batch"]) == (
        "fits",
        pytest.approx(2 * GIB / a_token, rel=0.15),
    )


def test_a_call_that_is_not_modelled_is_named(on_torch):
    finished = on_torch("import torch; torch.linalg.ldl_factor(torch.ones(999, 999).cuda())")
    assert_refused(finished.returncode, finished.stderr, "does not model cusolverDn", "sytrf")


def test_the_physical_path_gives_the_simulated_peak_on_the_stand_in(blocks, measure):
    with simulated_environment(find_card("l4")) as variables:
        own = {name: value for name, value in variables.items() if name != "PYTHONPATH"}
        run, _ = measure("--device=gpu", "--steps=4", BLOCKS, **own, CUDA_VISIBLE_DEVICES="0")
    assert run["devices"][0]["kind"] == "gpu"
    for category in (None, "weights", "optimizer", "activations"):
        assert peak(run, category) == pytest.approx(peak(blocks(), category), rel=0.05)


@pytest.mark.parametrize("quick", [True, *slow(False)])
def test_selfcheck_compares_a_card_with_its_twin(tmp_path, with_torch, quick):
    """The stand-in driver is in the physical card's place."""
    with simulated_environment(find_card("l4"), context_bytes=701 * MIB) as variables:
        env = variables | with_torch | {"CUDA_VISIBLE_DEVICES": "0"}
        line = ("--json", "--backend=torch", f"--quick={quick}")
        found = json_of(tfmem_command("selfcheck", *line, env=env, cwd=tmp_path))
    assert found["context_bytes"] == 701 * MIB
    peaks = [each["difference"] for each in found["figures"] if "asked for" in each["figure"]]
    assert peaks == pytest.approx([0] * (1 if quick else 3), abs=0.02)


def test_the_flagfile_names_the_logits(once, with_torch):
    flagfile = f"--flagfile={ROOT / 'flags/mbert_vs_mt5_torch.flags'}"
    report = once("diagnose", flagfile, env=with_torch)
    assert finding_ids(report["runs"][0])[0] == "vocabulary_logits"
    assert re.match(r"bert.* higher than mt5.* more on vocabulary logits", report["comparison"])


def test_a_models_plan_has_pytorchs_own_remedies(once, with_torch):
    flags = ("--card=t4", "--memory_limit=1024", "--only_remedies=recompute")
    plan = once("plan", *BERT, *flags, env=with_torch)
    [row], [remedy] = plan["plans"], plan["remedies"]
    assert remedy["max_batch"] > 1.2 * row["max_batch"] > 100
    assert remedy["code"] == "model.gradient_checkpointing_enable()"


@pytest.mark.parametrize(
    "flags",
    [
        ("--gpus=4", "--sharding=fsdp", "--lora_rank=4"),
        *slow(("--gpus=2", "--gradient_accumulation=4"), ("--mode=infer", "--precision=float16")),
        *slow(
            ("--model=Llama-3.2-1B", "--config_overrides=num_hidden_layers=2", "--mode=generate")
        ),
    ],
)
def test_a_model_is_built_from_its_config(once, with_torch, flags):
    [run] = once("diagnose", *BERT, "--card=l4", *flags, env=with_torch)["runs"]
    assert (run["verdict"], peak(run, "unattributed")) == ("fits", 0)
    share = 4 if "--sharding=fsdp" in flags else 2 if "--precision=float16" in flags else 1
    whole = 4 * run["workload"]["parameters"]
    assert asked_for(cards_of(run)[-1], "weights") == pytest.approx(whole / share, rel=0.02)


def test_a_keras_model_is_measured_on_it(once, with_torch):
    model = f"--model={SCRIPTS}/wide_samples.py:build"
    [run] = once("diagnose", model, "--backend=torch", "--batch_size=2", env=with_torch)["runs"]
    assert (run["backend"], run["verdict"], peak(run, "unattributed")) == ("torch", "fits", 0)
    assert peak(run) >= 2 * 64 * MIB


@pytest.mark.parametrize("number", [11, *slow(1, 3, 4, 5)])
def test_a_generated_script_gets_the_answer_of_a_run_of_every_step(
    with_torch, monkeypatch, tmp_path, number
):
    for name, value in with_torch.items():
        monkeypatch.setenv(name, value)
    assert compare(generate(0, number, on_torch=True), tmp_path).result == "right"


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (["--xla"], "--xla"),
        (["--gpus=2", "--sharding=tensor"], "DDP and FSDP"),
        (["--device=cpu"], "no count"),
        (["--backend=tensorflow", "--expandable_segments"], "PyTorch's"),
    ],
)
def test_what_it_cannot_do_is_refused(in_process, flags, said):
    status, _, error = in_process("diagnose", *BERT, *flags)
    assert_refused(status, error, said)


def test_without_the_extra_a_script_gets_the_install_line(run_source):
    if importlib.util.find_spec("torch"):
        pytest.skip("PyTorch is installed")
    finished = run_source("import torch", "--card=t4", "train.py")
    assert finished.returncode == 1
    assert finished.stderr.endswith("pip install '.[torch]'\n")


def test_the_callback_and_track_read_pytorch(on_torch):
    source = """
        import os; os.environ["KERAS_BACKEND"] = "torch"
        import json, keras, numpy as np, tfmem, torch
        from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
        model = keras.Sequential([keras.Input([1024]), keras.layers.Dense(1024)])
        model.compile("sgd", "mse")
        x = np.ones((64, 1024), "float32")
        model.fit(x, x, verbose=0, callbacks=[tfmem.MemoryCallback("logs", trace_steps=[2])])
        peak = torch.cuda.max_memory_allocated()
        with tfmem.track() as block: torch.ones([64, 2**18], device="cuda")
        written = EventAccumulator("logs/memory").Reload().Scalars("memory/GPU:0/peak")[-1].value
        traced = tfmem.load("logs/snapshot.pickle").to_dict()["runs"][0]["backend"]
        print("FOUND", json.dumps([block.peak_bytes - block.start_bytes, written, peak, traced]))
    """
    finished = on_torch(source)
    assert "tensorflow_holds_card" not in finding_ids(json_of(finished)["runs"][0])
    taken, written, peak, traced = json.loads(re.search("FOUND (.*)", finished.stderr)[1])
    assert (taken, written * MIB, traced) == (64 * MIB, pytest.approx(peak), "torch")
