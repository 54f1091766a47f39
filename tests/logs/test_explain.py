"""`explain` on logs of every kind, saved in every way. The logs here are written for the tests."""
# ruff: noqa: E501 (a log's lines are long)

import gzip
import io
import json
import re
import subprocess

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support import assert_refused, command_line, flowing

import tfmem
from tfmem.logs import patterns
from tfmem.logs.explanation import analyse
from tfmem.logs.lines import relevant_lines
from tfmem.units import GIB, MIB

W = "2022-03-01 10:00:00.000001: W tensorflow/core/common_runtime/bfc_allocator.cc:479] "
CREATED = "Created device /job:localhost/replica:0/task:0/device:GPU:0 with {} MB memory:  -> device: 0, name: {}, pci bus id: 0000:00:04.0\n"
TENSOR = "OOM when allocating tensor with shape{} and type float on /job:localhost/replica:0/task:0/device:GPU:0 by allocator GPU_0_bfc\n"


def dump(request, in_use, limit=8 * GIB, op="encoder/attention/MatMul", allocator="GPU_0_bfc"):
    return (
        f"{W}Allocator ({allocator}) ran out of memory trying to allocate {request / MIB:.2f}MiB "
        f"(rounded to {request})requested by op {op}\n"
        "Current allocation summary follows.\n"
        f"{W}InUse at 7f0000000000 of size 1073741824 next 2\n"
        f"{W}Free  at 7f0040000000 of size 104857600 next 3\n"
        f"{W}12 Chunks of size 50331648 totalling 576.00MiB\n"
        f"{W}1 Chunks of size 1073741824 totalling 1.00GiB\n"
        f"{W}Stats: \nLimit:       {limit}\nInUse:       {in_use}\nMaxInUse:    {limit - 256}\n"
        "NumAllocs:   77\n"
    )


def torch(tried, allocated, free, reserved):
    return (
        f"RuntimeError: CUDA out of memory. Tried to allocate {tried} (GPU 0; 15.78 GiB total "
        f"capacity; {allocated} already allocated; {free} free; {reserved} reserved in total by PyTorch)\n"
    )


FULL = (
    "Epoch 1/3 caf\xe9\n"
    + dump(384 * MIB, 8 * GIB - 200 * MIB)
    + 'Traceback (most recent call last):\n  File "train.py", line 41, in <module>\n'
    + '  File "/env/site-packages/keras/engine/training.py", line 9, in fit\n'
    + "ResourceExhaustedError: "
    + TENSOR.format("[32,12,512,512]")
)
NEW_TORCH = (
    "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 512.00 MiB. GPU 0 has a total "
    "capacity of 23.50 GiB of which 100.00 MiB is free. Process 77 has 3.00 GiB memory in use. Of "
    "the allocated memory {} GiB is allocated by PyTorch, and {} MiB is reserved by PyTorch but "
    "unallocated.\n"
)
REFUSAL = "E cuda_driver.cc:828] failed to allocate 7.00G (7516192768 bytes) from device: CUDA_ERROR_OUT_OF_MEMORY: out of memory\n"
SCRATCH = f"{W}Allocator (GPU_0_bfc) ran out of memory trying to allocate 2.15GiB with freed_by_count=0. The caller indicates that this is not a failure, but this may mean that there could be performance gains.\n"
CUDNN = "E cuda_dnn.cc:329] Could not create cudnn handle: CUDNN_STATUS_INTERNAL_ERROR\n"
XLA = (
    "RESOURCE_EXHAUSTED: Out of memory while trying to allocate 9000000000 bytes.\n"
    "BufferAssignment stats:\n     total allocation:   15.10GiB\nPeak buffers:\n"
    "\tBuffer 1:\n\t\tSize: 3.00GiB\n\t\tShape: bf16[64,512,49152]\n"
)
ASYNC = (
    "E gpu_cudamallocasync_allocator.cc:361] gpu_async_0 cuMemAllocAsync failed to allocate {} bytes: CUDA_ERROR_OUT_OF_MEMORY: out of memory\n"
    " Reported by CUDA: Free memory/Total memory: 104857600/17179869184\n"
    "Stats: Limit:     0\nInUse:     {}\nMaxInUse:  16000000000\n"
)
SHRUNK = "W hlo_rematerialization.cc:3021] Can't reduce memory use below 9.00GiB (9663676416 bytes) by rematerialization; only reduced to 20.00GiB (21474836480 bytes), down from 24.00GiB\n"
RNN = "InternalError: Failed to call DoRnnForward with model config: [rnn_mode, rnn_input_mode, rnn_direction_mode]: 2, 0, 0 , [num_layers, input_size, num_units, dir_count, max_seq_length, batch_size, cell_num_units]: [1, 64, 256, 1, 900, 512, 256] \n"
NO_ALGORITHM = "NotFoundError: No algorithm worked!  Error messages:\n"
HBM = "RESOURCE_EXHAUSTED: XLA:TPU compile permanent error. Ran out of memory in memory space hbm. Used 20.50G of 15.75G hbm. Exceeded hbm capacity by 4.75G.\n"
CONVERTS = (
    "E pjrt_stream_executor_client.cc:2000] RESOURCE_EXHAUSTED: Out of memory while trying to allocate 262144000 bytes.\n"
    " parameter allocation: 500.00MiB\n preallocated temp allocation: 0B\n total allocation: 750.00MiB\n"
    " Entry Parameter Subshape: f32[32000,4096]\n"
)
CASES = [
    (ASYNC.format(GIB, 15 * GIB), "pool_full", "tensorflow"),
    (ASYNC.format(GIB, 2 * GIB), "card_taken", "tensorflow"),
    (ASYNC.format(40 * GIB, 2 * GIB), "tensor_too_large", "tensorflow"),
    (SHRUNK, "harmless_warning", "tensorflow"),
    (SHRUNK + "Out of memory while trying to allocate 9000000000 bytes.", "pool_full", "tensorflow"),
    (HBM, "pool_full", "tensorflow"),
    ("jaxlib.XlaRuntimeError: " + HBM.replace("hbm", "vmem"), "out_of_memory", "jax"),
    ("Attempting to allocate 2.00G. That was not possible. There are 900.00M free.", "pool_full", "tensorflow"),
    ("rocm_driver.cc:606] failed to allocate 9.00TiB (9895604649984 bytes) from device: HIP_ERROR_OutOfMemory", "tensor_too_large", "tensorflow"),
    ("could not create handle: miopenStatusAllocFailed", "no_room_for_libraries", "tensorflow"),
    ("Error: command buffer exited with error status.\nInsufficient Memory (IOAF code 8)", "out_of_memory", "tensorflow"),
    ("Resource exhausted: OOM when allocating a buffer of 419430400 bytes", "out_of_memory", "tensorflow"),
    (TENSOR.format("[16,128,98,98]").replace("GPU:0 by allocator GPU_0_bfc", "DML:0 by allocator DmlAllocator"), "out_of_memory", "tensorflow"),
    (NO_ALGORITHM + "Profiling failure on CUDNN engine eng0{}: UNKNOWN: CUDNN_STATUS_ALLOC_FAILED", "no_room_for_libraries", "tensorflow"),
    (SCRATCH + NO_ALGORITHM, "out_of_memory", "tensorflow"),
    (RNN, "out_of_memory", "tensorflow"),
    (dump(GIB, 8 * GIB - MIB) + RNN, "pool_full", "tensorflow"),
    ("CUDNN_STATUS_BAD_PARAM\n" + RNN, "none", "tensorflow"),
    ("Insufficient resources to load servable {name: net version: 2}", "out_of_memory", "tensorflow"),
    ("The kernel for train.ipynb appears to have died. It will restart automatically.", "host_memory", None),
    ("Your notebook tried to allocate more memory than is available. It has restarted.", "host_memory", None),
    ("Command 'train' died with <Signals.SIGKILL: 9>.", "host_memory", None),
    ("Could not load library cudnn_cnn_infer64_8.dll\nThe Kernel crashed while executing code", "none", None),
    (CUDNN + "Memory usage: 20000000000 bytes free, 25000000000 bytes total.\n", "none", "tensorflow"),
    (CUDNN + "Memory usage: 20000000 bytes free, 25000000000 bytes total.\n", "no_room_for_libraries", "tensorflow"),
    ("ResourceExhaustedError: Graph execution error:\n\ncache.tmp; No space left on device", "none", None),
    ("No space left on device\nResourceExhaustedError: failed to allocate memory", "out_of_memory", "tensorflow"),
    (FULL, "pool_full", "tensorflow"),
    (TENSOR.format("[54000,128,128,3]") + "[Op:GatherV2]", "input_copied_to_device", "tensorflow"),
    (TENSOR.format("[54000,128,300]") + "[Op:GatherV2]", "out_of_memory", "tensorflow"),
    ("jax.errors.JaxRuntimeError: INTERNAL: No reference output found!", "no_room_for_libraries", "jax"),
    ("NotFoundError: Autotuning failed for HLO: %conv with error: No valid config found!", "no_room_for_libraries", "tensorflow"),
    ("ERROR: Unexpected bus error encountered in worker. This might be caused by insufficient shared memory (shm).", "host_memory", "pytorch"),
    (NEW_TORCH.format("21.80", "900.00"), "fragmentation", "pytorch"),
    (CONVERTS, "out_of_memory", "jax"),
    ("RuntimeError: CUDA Error: out of memory", "out_of_memory", "pytorch"),
    ("jaxlib.XlaRuntimeError: Resource exhausted: Out \nof memory while trying to allocate 900 bytes.", "out_of_memory", "jax"),
    (dump(9 * GIB, GIB), "tensor_too_large", "tensorflow"),
    (TENSOR.format("[600000,600000]"), "tensor_too_large", "tensorflow"),
    (CREATED.format(13757, "Tesla T4") + TENSOR.format("[5000,1000000]"), "tensor_too_large", "tensorflow"),
    (dump(GIB, 5 * GIB), "fragmentation", "tensorflow"),
    (dump(3 * GIB, 6 * GIB, op="_EagerConst"), "input_copied_to_device", "tensorflow"),
    (dump(MIB, 8 * GIB - 256, op="_EagerConst"), "pool_full", "tensorflow"),
    ("InternalError: Dst tensor is not initialized.", "input_copied_to_device", "tensorflow"),
    (CREATED.format(411, "Tesla T4") + TENSOR.format("[32,768]"), "card_taken", "tensorflow"),
    (CREATED.format(1024, "Tesla T4") + TENSOR.format("[32,768]"), "out_of_memory", "tensorflow"),
    ("totalMemory: 10.92GiB freeMemory: 301.00MiB\n" + CUDNN, "card_taken", "tensorflow"),
    ("InternalError: cudaSetDevice() on GPU:0 failed. Status: out of memory", "card_taken", "tensorflow"),
    (REFUSAL * 9 + dump(64 * MIB, GIB), "card_taken", "tensorflow"),
    (REFUSAL + FULL, "pool_full", "tensorflow"),
    (CUDNN, "no_room_for_libraries", "tensorflow"),
    ("failed to create cublas handle: CUBLAS_STATUS_NOT_INITIALIZED", "no_room_for_libraries", "tensorflow"),
    ("Loaded runtime CuDNN library: 8.0.5 but source was compiled with: 8.1.0.\n" + CUDNN, "none", "tensorflow"),
    (dump(GIB, 8 * GIB, allocator="gpu_host_bfc"), "host_memory", "tensorflow"),
    (TENSOR.format("[9,9]").replace("GPU:0 by allocator GPU_0_bfc", "CPU:0 by allocator cpu"), "host_memory", "tensorflow"),
    ("failed to alloc 8589934592 bytes on host: CUDA_ERROR_OUT_OF_MEMORY", "host_memory", "tensorflow"),
    ("slurmstepd: error: Detected 1 oom_kill event in StepId=12.batch.", "host_memory", None),
    ("[9.1] Out of memory: Killed process 4242 (python) total-vm:9000kB", "host_memory", None),
    (SCRATCH + "run.sh: line 3:  4242 Killed     python train.py", "host_memory", None),
    ("MemoryError: Unable to allocate 74.5 GiB for an array with shape (100000, 100000) and data type float64", "host_memory", None),
    ("RuntimeError: Virtual devices cannot be modified after being initialized", "configured_too_late", "tensorflow"),
    (SCRATCH * 3, "harmless_warning", "tensorflow"),
    (SCRATCH + FULL, "pool_full", "tensorflow"),
    (TENSOR.format("[8,128,768]"), "out_of_memory", "tensorflow"),
    ("ResourceExhaustedError: failed to allocate memory [Op:AddV2]", "out_of_memory", "tensorflow"),
    (XLA, "out_of_memory", "tensorflow"),
    (CREATED.format(13757, "Tesla T4") + XLA, "pool_full", "tensorflow"),
    ("jaxlib.xla_extension.XlaRuntimeError: " + XLA, "out_of_memory", "jax"),
    (torch("2.00 GiB", "14.10 GiB", "300.00 MiB", "14.40 GiB"), "pool_full", "pytorch"),
    (torch("2.00 GiB", "9.00 GiB", "300.00 MiB", "14.40 GiB"), "fragmentation", "pytorch"),
    (torch("20.00 MiB", "1.00 GiB", "3.00 MiB", "1.10 GiB"), "card_taken", "pytorch"),
    (torch("64.00 GiB", "1.00 GiB", "13.00 GiB", "1.10 GiB"), "tensor_too_large", "pytorch"),
    (NEW_TORCH.format("22.80", "120.00"), "pool_full", "pytorch"),
    (NEW_TORCH.format("2.50", "120.00"), "card_taken", "pytorch"),
    ("RuntimeError: CUDA error: out of memory", "out_of_memory", "pytorch"),
    ("[memory] Extending reserved space to 9088 MB (device gpu0)\nError: CUDA error 2 'out of memory'", "out_of_memory", "marian"),
    (CREATED.format(13757, "Tesla T4") + "Epoch 1/3\nloss: 0.3\nRoom for a bloom filter", "none", None),
    ("Unable to register cuDNN factory\nexcept MemoryError:\nimport skill", "none", None),
    ("ResourceExhaustedError: data.tfrecord; Too many open files", "none", None),
    ("", "none", None),
]  # fmt: skip


def explained(log):
    return tfmem.explain_error(log).to_dict()


@pytest.mark.parametrize(("log", "cause", "framework"), CASES, ids=range(len(CASES)))
def test_each_kind_of_log(log, cause, framework):
    result = explained(log)
    assert (result["cause"], result["framework"]) == (cause, framework)
    assert 1 <= len(result["advice"]) <= 4
    for quote in result["quotes"]:
        assert quote["text"][:40] in " ".join(log.split("\n")[quote["line"] - 1].split())


def test_the_figures_and_the_dump():
    result = explained(FULL)
    assert [result[f"{name}_bytes"] for name in ("requested", "in_use", "limit")] == [
        384 * MIB, 8 * GIB - 200 * MIB, 8 * GIB
    ]  # fmt: skip
    assert (result["shape"], result["user_line"]) == ([32, 12, 512, 512], "train.py, line 41")
    assert result["dump"] == {
        "largest_chunks": [GIB, 48 * MIB],
        "groups": [[1, GIB], [12, 48 * MIB]],
        "largest_free_bytes": 100 * MIB,
    }
    assert "attention scores at length 512" in result["notes"][0]


@pytest.mark.parametrize(
    ("shape", "guess"),
    [("[16,512,50257]", "vocabulary of 50,257"), ("[60000,28,28,1]", "data set")],
)
def test_what_a_shape_suggests(shape, guess):
    assert guess in explained(TENSOR.format(shape))["notes"][0]


def test_a_request_is_worked_out_from_a_shape_and_from_a_tpus_report():
    assert explained(TENSOR.format("[8,128,768]"))["requested_bytes"] == 8 * 128 * 768 * 4
    found = explained(HBM)
    assert (found["requested_bytes"], found["limit_bytes"]) == (20.5 * GIB, 15.75 * GIB)
    assert explained(ASYNC.format(GIB, 15 * GIB))["limit_bytes"] == 16 * GIB


def test_a_figure_that_is_not_in_the_log_says_where_it_is_from():
    bare, whole = (
        flowing(tfmem.explain_error(log).details()) for log in (TENSOR.format("[8,9,768]"), FULL)
    )
    for words in ("requested, going by its shape", "an assumed 14"):
        assert words in bare
        assert words not in whole


@pytest.mark.parametrize(
    ("log", "named"),
    [
        ("OSError: [Errno 28] No space left on device", "disk is full"),
        ("ResourceExhaustedError: a.tfrecord; Too many open files", "too many files"),
        ("RESOURCE_EXHAUSTED: Received message larger than max (5 vs. 4)", "gRPC"),
        ("'cuModuleLoadData' failed with 'CUDA_ERROR_INVALID_PTX'", "no kernels"),
        (
            "OutOfResources: out of resource: shared memory, Required: 2, Hardware limit: 1.",
            "blocks",
        ),
        ("XlaRuntimeError: Shared memory requested exceeds device resources", "blocks"),
        ("Could not load dynamic library 'libcudnn.so.8'\nEpoch 1/3", "says nothing"),
    ],
)
def test_what_only_looks_like_memory_is_named(log, named):
    result = explained(log)
    assert result["cause"] == "none"
    assert named in result["summary"]


FIT = '  File "/my work/a.py", line 7, in <module>\n    model.fit(x, y, batch_size={})\n'


@pytest.mark.parametrize("op", ["GatherV2", "_EagerConst"])
@pytest.mark.parametrize("shape", ["[54000,128,128,3]", "[54000,16384]"])
@pytest.mark.parametrize(("stated", "advised"), [(None, 32), (8, 8), (54000, 32)])
def test_an_array_that_did_not_fit_is_never_advised_as_one_batch(op, shape, stated, advised):
    log = (FIT.format(stated) if stated else "") + TENSOR.format(shape) + f"[Op:{op}]"
    assert f".batch({advised})" in str(explained(log)["advice"])


@pytest.mark.parametrize(("stated", "advised"), [(54000, 32), (16, 8)])
def test_one_batch_that_could_not_be_copied_is_made_smaller(stated, advised):
    log = FIT.format(stated) + TENSOR.format(f"[{stated},{2**26 // stated},8,3]")
    found = explained(log + "[Op:_EagerConst]")
    assert "one very large batch" in found["summary"]
    assert "will not help" not in str(found)
    assert f".batch({advised})" in found["advice"][0]


@pytest.mark.parametrize("stated", [1, 8, 64])
def test_a_whole_data_set_beside_a_stated_batch_is_kept_on_the_host(stated):
    log = FIT.format(stated) + TENSOR.format("[54001,128,128,3]") + "[Op:Cast]"
    advice = explained(log)["advice"]
    assert f".batch({stated})" in advice[0]
    assert "smaller batch" not in str(advice)


@pytest.mark.parametrize(
    ("log", "first"),
    [
        (FIT.format(64) + TENSOR.format("[64,128,224,224]"), "model.fit(x, y, batch_size=32)"),
        (FIT.format(1) + TENSOR.format("[1,16,4096,4096]"), "x = x[:, :2048]"),
        (FIT.format(1) + TENSOR.format("[1,4000,3000,64]"), "tf.image.resize"),
        (FIT.format(512) + RNN, "batch_size=256"),
        (FIT.format(8) + TENSOR.format("[50000,4096]") + "[[{{node Adam/Sqrt}}]]", "lighten_"),
        ('{"error": "' + TENSOR.format("[150,256,160,160]"), "max_batch_size"),
        ("Filling up shuffle buffer (this may take a while)\nKilled\n", "shuffle(1000)"),
        (TENSOR.format("[9000000,30]") + "[Op:OneHot]", "histogram_freq=0"),
        (TENSOR.format("[54000,128,128,3]") + "[Op:GatherV2]", "validation_data=(x[n:], y[n:])"),
        (
            "batch_size=32\n" + TENSOR.format("[2500,64,64,64]") + "[Op:Conv2D]",
            "model.predict(x, batch_size=32)",
        ),
        (CONVERTS, "Shard them"),
        ("XlaRuntimeError: INTERNAL: No reference output found!", "ALLOCATOR=platform"),
        ("DataLoader worker (pid 9) is killed by signal: Bus error.", "--shm-size"),
    ],
)
def test_the_first_advice_fits_the_log(log, first):
    assert first in explained(log)["advice"][0]


BAR = "{}/900 [====>.........] - ETA: 9s - loss: 0.3"
FAILED_FIT = FIT.format(64) + TENSOR.format("[64,128,224,224]")
TORCH_FULL = NEW_TORCH.format("22.80", "120.00")


@pytest.mark.parametrize(
    ("progress", "failure", "first"),
    [
        ("Epoch 1/9\n" + "\r".join(map(BAR.format, range(400))), FAILED_FIT, "rare large one"),
        ("Epoch 37/90\n", FAILED_FIT, "rare large one"),
        ("Epoch 12: loss 0.3", FAILED_FIT, "rare large one"),
        ("step 5200, loss 0.3", FAILED_FIT, "rare large one"),
        (" 40%|####      | 360/900 [01:00<02:00,  5.0it/s]", TORCH_FULL, "rare large one"),
        ("Epoch 1/9\n" + BAR.format(1), FAILED_FIT, "batch_size=32"),
        ("Epoch 1/9\n" + BAR.format(899), FAILED_FIT, "batch_size=32"),
        ("Map: 100%|##########| 900/900 [01:00<00:00,  5.0it/s]", TORCH_FULL, "batch size"),
        ("Epoch 9/9\n" + BAR.format(900) + "\nEpoch 1/9", FAILED_FIT, "clear_session"),
    ],
    ids=range(9),
)
def test_a_failure_after_many_good_steps_is_not_put_down_to_the_batch(progress, failure, first):
    assert first in explained(f"{progress}\n{failure}")["advice"][0]


JAX_FULL = "jaxlib.xla_extension.XlaRuntimeError: " + XLA
TORCH_SPLIT = torch("2.00 GiB", "9.00 GiB", "300.00 MiB", "14.40 GiB")
TENSORFLOWS_HINT = (
    "maybe the environment variable 'TF_GPU_ALLOCATOR=cuda_malloc_async' will improve it\n"
)
TORCHS_HINT = (
    "try setting PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True to avoid fragmentation\n"
)


@pytest.mark.parametrize(
    ("log", "shown", "remedy"),
    [
        (JAX_FULL, "export XLA_PYTHON_CLIENT_MEM_FRACTION=.95", "MEM_FRACTION"),
        ("XLA_CLIENT_MEM_FRACTION=.50\n" + JAX_FULL, 'os.environ["XLA_CLIENT_MEM_FRACTION"] = "1.0"', "MEM_FRACTION"),
        (JAX_FULL, 'os.environ.setdefault("XLA_CLIENT_MEM_FRACTION", ".95")', "MEM_FRACTION"),
        ("jax/_src\n" + CUDNN, "XLA_PYTHON_CLIENT_PREALLOCATE: false", "PREALLOCATE"),
        (CUDNN, "Overriding orig_value setting because the TF_FORCE_GPU_ALLOW_GROWTH environment variable is set.", "memory_growth=True"),
        (TENSORFLOWS_HINT + dump(GIB, 5 * GIB), "Using CUDA malloc Async allocator for GPU: 0", "cuda_malloc_async"),
        (TORCH_SPLIT + TORCHS_HINT, "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True python a.py", "expandable_segments"),
        (TORCH_FULL, '  File "/env/site-packages/torch/utils/_contextlib.py", line 116, in decorate_context', "no_grad"),
        (TORCH_FULL, '  File "/env/site-packages/torch/amp/autocast_mode.py", line 44, in decorate_autocast', "autocast"),
        (FAILED_FIT, "Mixed precision compatibility check (mixed_float16): OK", "mixed_float16"),
        (FAILED_FIT, "[[{{node recompute_grad/dense/MatMul}}]]", "recompute(model)"),
    ],
    ids=range(11),
)  # fmt: skip
def test_what_the_log_shows_was_done_is_not_advised(log, shown, remedy):
    assert remedy in " ".join(explained(log)["advice"])
    assert remedy not in " ".join(explained(f"{shown}\n{log}")["advice"])


def test_a_16_bit_tensor_is_not_halved_again():
    advice = explained(FAILED_FIT.replace("type float", "type half"))["advice"]
    assert "float16" not in " ".join(advice)


def test_the_last_line_confirms_it_on_the_logs_card_and_script():
    log = CREATED.format(38367, "NVIDIA A100-PCIE-40GB") + FIT.format(8) + TENSOR.format("[8,9,9]")
    line = "`tfmem plan --card=a100-40gb --remedies '/my work/a.py'`"
    assert explained(log)["advice"][-1].endswith(line)


@pytest.mark.parametrize(
    ("log", "words"),
    [
        (TORCH_FULL, "`tfmem plan --card=24064MiB --remedies train.py`"),
        (JAX_FULL, "`tfmem run --card=CARD train.py`"),
        ("keras/src/backend/jax/trainer.py\n" + FIT.format(8) + JAX_FULL, "recompute(model)"),
        (
            "Could not load library libcudnn_ops.so.9\n"
            "RuntimeError: cuDNN error: CUDNN_STATUS_NOT_INITIALIZED",
            "`pip install --force-reinstall torch`",
        ),
        (
            'File "/env/site-packages/torch/nn/modules/conv.py", line 4, in forward\n'
            "Could not load library libcudnn_ops.so.9",
            "`pip install --force-reinstall torch`",
        ),
        (
            "jax/_src\nLoaded runtime CuDNN library: 9.1.0 but source was compiled with: 9.8.0",
            "`pip install 'jax[cuda12]'`",
        ),
    ],
    ids=range(6),
)
def test_the_advice_on_another_backend_is_for_that_backend(log, words):
    advice = " ".join(explained(log)["advice"])
    assert words in advice
    assert "tensorflow" not in advice


def test_the_first_fatal_failure_is_explained_and_the_rest_counted():
    survived = dump(5 * GIB, 4 * GIB) + "step\n" * 500
    result = explained(SCRATCH + survived + FULL + dump(9 * GIB, GIB))
    assert (result["requested_bytes"], result["other_failures"], result["warnings"]) == (
        384 * MIB,
        2,
        1,
    )


@pytest.mark.parametrize(("skips", "said"), [(2, "rare enough to ignore"), (60, "too many")])
def test_fairseqs_share_of_skipped_batches(skips, said):
    progress = "| epoch 001: {} / 9000 loss=7.1, num_updates={}, lr=0.1\n"
    skip = "| WARNING: ran out of memory, skipping batch\n"
    result = explained(progress.format(1, 0) + skip * skips + progress.format(1001, 1000))
    assert result["framework"] == "fairseq"
    assert f"{skips} of 1,000 batches" in result["notes"][0]
    assert said in result["notes"][0]
    assert "--max-tokens" in result["advice"][0]


def prefixed(prefix):
    return "".join(prefix + line for line in FULL.splitlines(keepends=True))


def interleaved():
    other = dump(GIB, 5 * GIB).splitlines(keepends=True) + ["\n"] * 9
    pairs = zip(FULL.splitlines(keepends=True), ["\n", *other], strict=False)
    return "".join(f"worker-0  | {own}worker-1  | {theirs}" for own, theirs in pairs)


def notebook():
    outputs = [{"output_type": "stream", "text": FULL.splitlines(keepends=True)}]
    cells = [{"source": [CUDNN], "outputs": []}, {"source": [], "outputs": outputs}]
    return json.dumps({"cells": cells, "nbformat": 4}, indent=1)


SAVED = {
    "crlf": FULL.replace("\n", "\r\n").encode(),
    "cr": FULL.replace("\n", "\r").encode(),
    "powershell": FULL.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 without a mark": FULL.encode("utf-16-le"),
    "utf-16 without a mark, after a progress bar": (" 3/90 \u2501\u2501\u2501\u2501 9s\b\b\b\n" * 99 + FULL).encode("utf-16-le"),
    "utf-16 cut within a letter": (FULL + "end").encode("utf-16")[:-1],
    "utf-32": FULL.encode("utf-32"),
    "utf-8 and latin-1 mixed": b"caf\xe9\n" + FULL.replace(" ", "\u00a0").encode(),
    "latin-1 after a block of ascii": (b"x" * 99 + b"\n") * 11000 + FULL.encode("latin-1"),
    "a colour code cut short": b"\x1b]0;title\n\x1b[3\n" + FULL.encode(),
    "colour as a pager shows it": re.sub(r"(\d+|memory)", r"^[[1;31m\1^[[0m", FULL).encode(),
    "bom": FULL.encode("utf-8-sig"),
    "latin-1": FULL.encode("latin-1"),
    "colour": re.sub(r"(\d+|memory)", "\x1b[1;31m\\1\x1b[0m", FULL).encode(),
    "progress bar": prefixed(" 3/90 [>....] - ETA: 9s\b\b\b\b\r").encode(),
    "markdown": f"> ```text\n{prefixed('> ')}> ```".encode(),
    "no-break spaces": FULL.replace(" ", "\u00a0").encode(),
    "kubernetes": prefixed("[pod/train-0/main] 2024-05-01T10:00:00.000000001Z ").encode(),
    "slurm": prefixed(" 3: ").encode(),
    "docker json": "".join(json.dumps({"log": f"{n}\n"}) + "\n" for n in FULL.split("\n")).encode(),
    "one line": FULL.replace("\n", " ").encode(),
    "wrapped": FULL.replace("with shape", "with\nshape").replace("(rounded to", "(rounded\nto").encode(),
    "interleaved": interleaved().encode(),
    "gzip": gzip.compress(FULL.encode()),
    "gzip cut short": gzip.compress(FULL.encode())[:-6],
    "notebook": notebook().encode(),
    "across blocks": (b"x" * 99 + b"\n") * 10484 + FULL.encode(),
}  # fmt: skip


def essentials(data):
    found = analyse([("log", io.BytesIO(data))])
    return found.cause, found.requested_bytes, found.in_use_bytes, found.limit_bytes, found.shape


@pytest.mark.parametrize("form", SAVED)
def test_a_log_reads_the_same_however_it_was_saved(form):
    sizes = (384 * MIB, 8 * GIB - 200 * MIB, 8 * GIB)
    assert essentials(SAVED[form]) == ("pool_full", *sizes, (32, 12, 512, 512))


def test_standard_input_and_no_escape_code_reaches_the_terminal():
    log = FULL.replace("ResourceExhaustedError", "\x1b]0;title\x07\x1b[2J\x1bc\x9bError").encode()
    out = subprocess.run(command_line("explain"), input=log, capture_output=True, check=True).stdout
    assert flowing(out.decode()).startswith("The pool is full: 7.8 GiB of 8.0 GiB was live")
    assert not re.search("[\x1b\x07\x9b]", out.decode())
    assert max(map(len, out.decode().splitlines())) <= 80


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (bytes(range(256)) * 99, "is not text"),
        (bytes(10**5), "is not text"),
        (b"out of memory " * (2 * 10**6), "a line of over 16 MiB"),
        (gzip.compress(b"step\n" * 2**20) * 99, "gunzip"),
        (b"\x1f\x8bnot gzip", "damaged"),
    ],
    ids=["binary", "zeros", "endless line", "bomb", "damaged gzip"],
)
def test_what_is_no_log_is_refused(in_process, tmp_path, content, said):
    (tmp_path / "log").write_bytes(content)
    status, _, error = in_process("explain", "log")
    assert_refused(status, error, said)


LINES = [line for log, _, _ in CASES for line in log.splitlines()]
PIECES = st.sampled_from(sorted({word for line in LINES for word in re.split(r"(\W)", line)}))


@settings(max_examples=300)
@given(st.lists(st.sampled_from(LINES) | PIECES | st.sampled_from("\n\r0") | st.text(max_size=9)))
def test_no_text_crashes_the_reader(parts):
    for joint in ("", "\n"):
        try:
            assert "What to do" in str(tfmem.explain_error(joint.join(parts)))
        except tfmem.UsageError as error:
            assert "is not text" in str(error)


@given(st.sampled_from(LINES), st.integers(0, 200), st.integers(1, 40))
def test_no_repetition_stalls_the_reader(line, start, length):
    """With any pattern that backtracks badly, this would not end."""
    assert tfmem.explain_error(line[:start] + line[start : start + length] * 2000).cause


@settings(max_examples=600)
@given(st.sampled_from([log for log, _, _ in CASES[:-4] if log.count("Limit") < 2]), st.data())
def test_a_cut_log_gives_only_the_whole_logs_figures(log, data):
    log = log.replace(REFUSAL, "").replace(SCRATCH, "")  # which leaves one request in each
    start, end = sorted(data.draw(st.integers(0, len(log))) for _ in range(2))
    whole, part = explained(log), explained(log[start:end])
    for name in ("requested_bytes", "limit_bytes", "in_use_bytes"):
        if part[name] is not None:
            assert part[name] == pytest.approx(whole[name], rel=0.005 * (name in part["rounded"]))
    assert part["shape"] in (None, whole["shape"])


@pytest.mark.parametrize("table", ["SIGNALS", "CHUNKS", "FACTS"])
def test_whatever_a_pattern_matches_gets_past_the_keywords(table):
    """Only lines with a keyword are parsed, so a pattern whose text has none is never tried."""

    @settings(max_examples=15, suppress_health_check=list(HealthCheck))
    @given(st.data())
    def check(each, data):
        for text in examples(each.regex, data):
            if each.hint in text.lower():
                assert list(relevant_lines([text], "log")), text

    for each in getattr(patterns, table):
        check(each)


def examples(regex, data):
    """Text of the pattern's shape. Its lookarounds only narrow it, and are slow to satisfy."""
    simple = re.sub(
        r"\(\?<?[!=](?:[^()\\]|\\.|\([^()]*\))*\)|\\b|(?<![\[\\])\^|\$", "", regex.pattern
    )
    letters = st.characters(min_codepoint=32, max_codepoint=126)
    return [data.draw(st.from_regex(simple, fullmatch=True, alphabet=letters)) for _ in range(2)]
