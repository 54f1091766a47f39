"""What each framework prints about memory.

A figure is matched only with whatever ends it, so that a log which is cut gives no false one.
A group's name is the field of an Incident, or of the Context, that it fills.
"""

import re
from typing import NamedTuple

from tfmem.logs import progress
from tfmem.logs.already_done import SIGNS
from tfmem.logs.lookalikes import LOOKALIKES
from tfmem.units import GIB, KIB, MIB, TIB

_SIZE = r"\d{1,20}(?:\.\d{1,6})? ?(?:[KMGT]i?B|B\b|bytes)"
_TPU_SIZE = r"\d{1,9}(?:\.\d{1,6})?[BKMGT](?=[\s.,])"
_STAT = rf"(?:{_SIZE}|\d{{1,20}}(?=[\s\\\"<]))"
_SHAPE = r"\[[\d, ]{0,200}\]"
_UNITS = {"K": KIB, "M": MIB, "G": GIB, "T": TIB}


class Pattern(NamedTuple):
    kind: str
    hint: str  # in lower case: no line without it can match
    source: str

    @property
    def regex(self) -> re.Pattern[str]:
        """Compiled only once a line has the hint, as most never do."""
        return re.compile(self.source)


def read_size(text: str) -> tuple[int, bool]:
    """Bytes, and whether the log gave them exactly."""
    match = re.fullmatch(r"([\d.]+) ?([KMGT]?).*", text)
    assert match
    if not match[2] and "." not in match[1]:
        return int(match[1]), True
    return round(float(match[1]) * _UNITS.get(match[2], 1)), False


def _table(*rows: tuple[str, str, str]) -> list[Pattern]:
    def spelled(regex: str) -> str:
        return regex.replace("BYTES", _TPU_SIZE).replace("SIZE", _SIZE).replace("SHAPE", _SHAPE)

    return [Pattern(kind, hint, spelled(regex)) for kind, hint, regex in rows]


_RAN_OUT = (
    r"(?:Allocator \((?P<allocator>\w{1,60})\) r|\bR|\br)an out of memory trying to allocate "
)

SIGNALS = _table(
    ("scratch", "freed_by", _RAN_OUT + r"(?P<requested>SIZE)[\w ]{0,30} with freed_by_count"),
    ("scratch", "not a failure", _RAN_OUT + r"(?P<requested>SIZE)\. +The caller indicates"),
    ("scratch", "garbage", r"Garbage collection: deallocate free memory regions"),
    (
        "refused",
        "ran out of memory trying",
        _RAN_OUT + r"(?P<requested>SIZE)(?![\w ]{0,30} with freed_by|\. +The caller)"
        r"(?: \(rounded to (?P<rounded>\d{1,20})\))?"
        r"(?:[\w ]{0,30}requested by op (?P<op>[\w./-]{1,400})(?=[\s\\\"]))?",
    ),
    (
        "refused",
        "cumemalloc",
        r"cuMemAlloc(?:Async)? failed to allocate (?P<requested>\d{1,20})(?: bytes|: )",
    ),
    (
        "dump",
        "free memory/total",
        r"Free memory/Total memory: (?P<free>\d{1,20})/(?P<total>\d{1,20})(?=[\s\\\"])",
    ),
    ("scratch", "redzone", r"Failed to allocate memory for convolution redzone"),
    (
        "shrunk",
        "rematerialization",
        r"Can't reduce memory use below (?P<negative>-)?.{1,60} by rematerialization; only reduced"
        r" to \S{1,20} \((?P<program>\d{1,20}) bytes\)",
    ),
    (
        "shrunk",
        "input/output arguments",
        r"byte size of input/output arguments \((?P<arguments>\d{1,20})\) exceeds the base limit",
    ),
    ("dump", "dump for", r"BFCAllocator dump for (?P<allocator>\w{1,60})\s"),
    ("dump", "memory_limit_", r"memory_limit_: (?P<limit>\d{1,20}) "),
    ("dump", "in-use chunks:", r"Sum Total of in-use chunks: (?P<in_use>SIZE)"),
    ("dump", "limit:", rf"(?<![a-mo-z])Limit:\s{{1,40}}(?P<limit>{_STAT})"),
    ("dump", "inuse:", rf"(?<![a-mo-z])InUse:\s{{1,40}}(?P<stated_in_use>{_STAT})"),
    ("dump", "maxinuse:", rf"MaxInUse:\s{{1,40}}(?P<most_in_use>{_STAT})"),
    (
        "tensor",
        "oom when",
        r"OOM when allocating (?:\w{1,20} )?tensor (?:with|of) shape ?(?P<shape>SHAPE)"
        r"(?: and type (?P<dtype>\w{1,20})(?=[\s\\]))?"
        r"(?: on \S{0,120}device:(?P<device>[A-Z]{3}))?"
        r"(?:\S{0,4} by allocator (?P<allocator>\w{1,60})\s)?",
    ),
    ("copy", "dst tensor", r"(?:to run (?P<op>\w{1,80}): )?Dst tensor is not initialized"),
    (
        "xla",
        "while trying to allocate",
        r"of memory while trying to allocate (?P<requested>SIZE)",
    ),
    (
        "xla",
        "allocate request",
        r"Failed to allocate request for \S{1,20} \((?P<requested>\d{1,20})B\)",
    ),
    ("xla", "memory allocating", r"Out of memory allocating (?P<requested>\d{1,20}) bytes"),
    ("xla", "new constant", r"Failed to allocate (?P<requested>\d{1,20}) bytes for new constant"),
    (
        "xla",
        "in memory space",
        r"Ran out of memory in memory space (?P<space>[a-z]{1,12})\b"
        r"(?:\. Used (?P<requested>BYTES) of (?P<limit>BYTES))?",
    ),
    (
        "xla",
        "not possible",
        r"Attempting to (?:allocate|reserve) (?P<requested>BYTES).{0,40}That was not possible\."
        r"(?: There are (?P<free>BYTES) free)?",
    ),
    (
        "xla",
        "would exceed memory",
        r"Allocation \(size=(?P<requested>\d{1,20})\) would exceed memory "
        r"\(size=(?P<limit>\d{1,20})\)",
    ),
    (
        "rnn",
        "model config",
        r"Failed to call (?:Do|Then)Rnn(?:For|Back)ward with model config"
        r"(?:.{0,300}batch_size(?:, cell_num_units)?\]: (?P<rnn>SHAPE))?",
    ),
    ("algorithms", "algorithm", r"No algorithm (?:without scratch )?worked"),
    ("buffers", "total allocation", r"total allocation:\s{1,40}(?P<program>SIZE)"),
    ("buffers", "parameter allocation", r"parameter allocation:\s{1,40}(?P<arguments>SIZE)"),
    ("buffers", "temp allocation", r"preallocated temp allocation:\s{1,40}(?P<working>SIZE)"),
    ("buffers", "shape:", r"(?:Subs|S)hape: (?P<dtype>[a-z]{1,4}\d{0,3})(?P<shape>SHAPE)"),
    (
        "driver",
        "from device",
        r"ailed to allocate \S{1,20} \((?P<requested>\d{1,20}) bytes\) from device",
    ),
    (
        "driver",
        "device memory",
        r"[Ff]ailed to (?:allocate|create) device memory.{0,200}OUT_OF_MEMORY",
    ),
    (
        "start",
        "memory",
        r"(?:cuDevicePrimaryCtxRetain|cuCtxCreate|cuInit|failed initializing StreamExecutor"
        r"|implicit initialization on|cudaSetDevice\(\)|[Ff]ailed to (?:create|retain) (?:a )?"
        r"(?:CUDA )?context).{0,200}(?:OUT_OF_MEMORY|out of memory)",
    ),
    ("start", "busy or unav", r"CUDA-capable device\S{0,4} (?:are|is|is/are) busy or unavailable"),
    (
        "libraries",
        "cudnn",
        r"(?:[Cc]ould not create cudnn handle|cuDNN error): CUDNN_STATUS_(?:ALLOC_FAILED"
        r"|INTERNAL_ERROR|NOT_INITIALIZED)|because cuDNN failed to initialize",
    ),
    (
        "libraries",
        "alloc",
        r"CUDNN_STATUS_(?:ALLOC_FAILED|INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED)"
        r"|CU(?:FFT|SOLVER_STATUS|SPARSE_STATUS)_ALLOC_FAILED|miopenStatusAllocFailed",
    ),
    (
        "libraries",
        "memory",
        r"rocblas_status_memory_error|ran out of memory trying to instantiate (?:command|graph)"
        r"|(?:cuModuleLoad|load in-memory CUBIN|ailed to load PTX|instantiate CUDA graph)"
        r".{0,200}CUDA_ERROR_OUT_OF_MEMORY",
    ),
    ("libraries", "initialize cublas", r"Failure to initialize cublas may be due to OOM"),
    ("libraries", "dnn library", r"DNN library initialization failed"),
    (
        "libraries",
        "blas",
        r"ailed to create cublas\w{0,2} handle|CUBLAS_STATUS_(?:ALLOC_FAILED|NOT_INITIALIZED)"
        r"|Blas \w{1,16} launch failed|without BLAS support",
    ),
    ("trials", "", r"INTERNAL: No reference output found!|No valid config found!"),
    ("libraries", "cusolver", r"Failed to create cuSolverDN instance"),
    ("host", "on host", r"failed to alloc (?P<requested>\d{1,20}) bytes on host"),
    (
        "host",
        "pinned host",
        r"not allocate pinned host memory(?: of size: (?P<requested>\d{1,20})\s)?",
    ),
    (
        "host",
        "for an array",
        r"Unable to allocate (?P<requested>[\d.]{1,9} [KMGT]iB) for an array with shape "
        r"(?P<shape>\([\d, ]{0,200}\))(?: and data type (?P<dtype>\w{1,20})\s)?",
    ),
    ("host", "cpuallocator", r"DefaultCPUAllocator: .{0,60}allocate (?P<requested>\d{1,20}) bytes"),
    ("host", "memoryerror", r"(?<![\w.])(?<!except )(?<!raise )MemoryError(?::(?! Unable)|\s*$)"),
    (
        "host",
        "alloc",
        r"std::bad_alloc|\[Errno 12\] Cannot allocate memory|Failed to allocate host memory"
        r"|Failed to allocate memory for the batch of component|cannot allocate memory for thread"
        r"|Failed to allocate \S{1,20} \((?P<requested>\d{1,20}) bytes\) of (?:pinned )?host",
    ),
    (
        "shared",
        "",
        r"out of shared memory|insufficient shared memory \(shm\)|killed by signal: Bus error"
        r"|unable to (?:allocate|open) shared memory|Error while creating shared memory segment",
    ),
    (
        "host_warning",
        "exceeds",
        r"Allocation of (?P<requested>\d{1,20}) exceeds \d+% of (?:free )?system",
    ),
    (
        "killed",
        "kill",
        r"oom[-_]kill|OOMKilled|Out of memory: Kill|killed by signal: Killed|\d Killed\b"
        r"|\bKilled: 9\b|zsh: killed|\b[Ss]ignal:? 9\b.{0,4}(?:SIGKILL|Killed)|Signals\.SIGKILL: 9"
        r"|SIGKILL\(-9\)|SIGKILL \(signal 9\)|Memory cgroup out of memory: Kill"
        r"|(?:^|[|>:\]] |\d)Killed\s*$|^\s*Killed\s*$",
    ),
    (
        "killed",
        "memory",
        r"[Ee]xceeded (?:job|step) memory limit|task \d+: Out Of Memory|State:? OUT_OF_MEMORY"
        r"|killed after reaching LSF memory|killed due to (?:the node running low on )?memory"
        r"|notebook tried to allocate more memory than|node was low on resource: memory",
    ),
    ("killed", " 137", r"[Ee]xit(?:ed with)? (?:code|status):? {1,8}137\b"),
    (
        "killed",
        "kernel",
        r"[Kk]ernel (?:for \S{1,200} )?appears to have died|Kernel crashed while"
        r"|KernelRestarter: restarting kernel|DeadKernelError: Kernel died",
    ),
    ("killed", "available ram", r"crashed after using all available RAM"),
    (
        "too_late",
        "initializ",
        r"(?<![\"'])(?:Physical|Virtual|Visible|Logical) devices cannot be modified "
        r"after being initialized",
    ),
    (
        "too_late",
        "already been init",
        r"already been initialized.{0,80}different|is being mapped to",
    ),
    (
        "torch",
        "tried to allocate",
        r"(?:CUDA|HIP) out of memory\. Tried to allocate (?P<requested>SIZE)"
        r"(?:.{0,20}GPU \d+; (?P<limit>SIZE) total capacity; (?P<in_use>SIZE) already allocated"
        r"(?:; (?P<free>SIZE) free(?:; SIZE allowed)?"
        r"(?:; (?P<cached>SIZE) cached|; (?P<reserved>SIZE) reserved)?)?)?",
    ),
    (
        "torch",
        "has a total capac",
        r"total capaci?ty of (?P<limit>SIZE) of which (?P<free>SIZE) is free",
    ),
    (
        "torch",
        "allocated by pytorch",
        r"memory (?P<in_use>SIZE) is allocated by PyTorch"
        r"(?:.{0,120}and (?P<cached>SIZE) is reserved by PyTorch but unallocated)?",
    ),
    ("marian", "cuda error 2", r"CUDA error 2 'out of memory'"),
    (
        "generic",
        "out of",
        r"(?:CUDA [Ee]rror|error ?(?:\(2\)|=2) ?): out of memory|WARNING: ran out of memory"
        r"|(?:CUDA|HIP) out of memory(?!\. Tried to allocate \d)|MPS backend out of memory"
        r"|RESOURCE_EXHAUSTED: Out of memory(?! while| alloc)|DML allocator out of memory"
        r"|for GPU ran out of memory when|Ran out of GPU memory when",
    ),
    (
        "generic",
        "memory",
        r"CUDA_ERROR_OUT_OF_MEMORY|HIP_ERROR_OutOfMemory|hipErrorOutOfMemory|E_OUTOFMEMORY"
        r"|HSA_STATUS_ERROR_OUT_OF_RESOURCES.{0,200}memory|not enough GPU video memory"
        r"|Insufficient Memory \((?:IOAF code 8|0{7}8)|CommandBufferCallbackErrorOutOfMemory"
        r"|failed to allocate memory|Allocating \d{1,20} bytes exceeds the memory limit of",
    ),
    ("generic", "8007000e", r"(?i:HRESULT.{0,40}8007000e)"),
    ("generic", "servable", r"Insufficient resources to load servable"),
    ("generic", "scratch", r"ailed to allocate (?:the )?scratch (?:space|memory|buffer)"),
    (
        "generic",
        "oom when",
        r"OOM when allocating(?: a buffer of (?P<requested>\d{1,20}) bytes)?",
    ),
    ("exhausted", "exhausted", r"ResourceExhaustedError(?: \(see above for traceback\))?:"),
)

CHUNKS = _table(
    (
        "group",
        "chunks of size",
        r"(?<=[\] ])(?P<count>\d{1,12}) Chunks of size (?P<size>\d{1,20}) ",
    ),
    (
        "chunk",
        " at ",
        r"(?P<state>InUse|Free|Chunk) {1,2}at (?:0x)?[0-9a-fA-F]{1,20} (?:next \d{1,20} )?"
        r"of size (?P<size>\d{1,20})(?=\s)",
    ),
)

PROGRESS = _table(*(("steps", "", source) for source in progress.LINES))

_CALLS = (
    "fit|predict|evaluate|generate|load_model|load_weights|from_preset|from_pretrained|add_weight"
    "|add_variable_from_reference|create_slot|apply_gradients"
)
FACTS = _table(
    (
        "pool",
        "mb memory",
        r"Created (?:TensorFlow )?device .{0,120}GPU:\d+ with (?P<pool>\d{1,9} MB) memory"
        r"(?:.{0,60}name: (?P<card>[^,]{1,80}),)?",
    ),
    ("card", "memory: ", r"(?:Total memory|totalMemory): (?P<total>SIZE)"),
    ("card", "memory: ", r"(?:Free memory|freeMemory): (?P<free>SIZE)"),
    # With TF_CPP_VMODULE=bfc_allocator=1, these three tell of each region that a pool takes.
    ("region", "extending alloc", r"Extending allocation by \S{1,20} bytes for (?P<of>\w{1,60})"),
    ("region", "total allocated", r"Total allocated bytes: (?P<total>SIZE)"),
    ("region", "memory at", r"memory at (?P<start>0x[0-9a-f]{1,16}) to (?P<end>0x[0-9a-f]{1,16})"),
    ("workspace", "reserved space", r"Extending reserved space to (?P<workspace>\d{1,9} MB)"),
    (
        "node",
        "node",
        r"(?:\[\[(?:\{\{)?[Nn]ode:? |Node: '|Detected at node '?)(?P<node>[\w./-]{1,400})[ '}]",
    ),
    ("node", "[op:", r"\[Op:(?P<node>_?[A-Z]\w{1,80})\]"),
    (
        "frame",
        'file "',
        r'File "(?P<file>[^"]{1,400})", line (?P<line>\d{1,9}),(?P<top> in <module>)?',
    ),
    (
        "layer",
        "when calling",
        r"encountered when calling (?:layer [\"'](?P<layer>[\w.-]{1,100})[\"']"
        r"|(?P<kind>\w{1,100})\.call\(\))",
    ),
    (
        "call",
        "",
        rf"\.(?P<call>{_CALLS})\(",
    ),
    ("call", "in ", rf"\bin (?P<call>{_CALLS})(?=[\(\s])"),
    ("call", "in ", r"\bin (?P<call>build|uniform|normal|truncated_normal)(?=[\(\s])"),
    ("call", "inference_", r"__inference_(?P<call>train|test|predict)_function"),
    ("batch", "batch_size", r"(?<!\w)batch_size ?= ?(?P<batch>[1-9]\d{0,6})(?=[,\)\s])"),
    (
        "keras 3",
        "",
        r"keras[/\\]src[/\\](?:backend[/\\]|trainers|ops)|_step_on_(?:iterator|data)"
        r"|when calling \w{1,100}\.call\(\)",
    ),
    (
        "tf-keras",
        "",
        r"tf_keras[/\\]|keras[/\\](?:src[/\\])?engine[/\\]"
        r"|__inference_(?:train|test|predict)_function",
    ),
    ("tf_keras", "tf_keras", r"tf_keras[/\\]"),
    ("split", "validation_split", r"in train_validation_split"),
    ("pjrt", "pjrt", r"pjrt_stream_executor_client"),
    ("shuffle", "shuffle buffer", r"Filling up shuffle buffer"),
    ("autotuning", "algorithm", r"determine best cudnn convolution algorithm"),
    *((name, "", pattern) for name, pattern in SIGNS.items()),
    ("cudnn error", "cudnn", r"CUDNN_STATUS_INTERNAL_ERROR"),
    (
        "idle",
        "bytes free",
        r"Memory usage: (?P<free>\d{1,20}) bytes free, (?P<total>\d{1,20}) bytes total",
    ),
    ("TPU", "", r"XLA:TPU|device:TPU|memory space [a-z]|That was not possible"),
    ("ROCm", "", r"rocm_driver|HIP_ERROR|hipErrorOut|miopenStatus|rocblas_"),
    ("Metal", "", r"\[METAL\]|name: METAL|IOAF code|kIOGPU|MPS backend|Metal device set"),
    ("DirectML", "", r"DmlAlloc|device:DML|name: DML|DML allocator|[Dd]irect[Mm][Ll]"),
    (
        "serving",
        "",
        r"tensorflow_serving|servable|_InactiveRpcError|[\"']error[\"']: ?[\"'].{0,80}OOM",
    ),
    ("updates", "updates", r"num_updates\"?[=: ]{1,2}\"?(?P<updates>\d{1,12})(?=\D)"),
    (
        "progress",
        "| epoch",
        r"epoch (?P<epoch>\d{1,6}):.{0,200}? (?P<done>\d{1,12}) ?/ ?(?P<of>\d{1,12})\D",
    ),
    ("skip", "skipping batch", r"[Ss]kipping batch"),
    ("skip", "recover from oom", r"attempting to recover from OOM"),
    *((name, "", each.pattern) for name, each in LOOKALIKES.items()),
    ("jax", "j", r"\bjax(?:lib)?[./]|JaxRuntimeError|\bjnp\."),
    ("pytorch", "torch", r"-packages[/\\]torch[/\\]"),
    ("marian", "marian", r"\[marian\]|marian::|/marian(?:-dev)?/src|Marian v\d"),
    ("fairseq", "fairseq", r"fairseq"),
)
