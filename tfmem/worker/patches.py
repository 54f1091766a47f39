"""Every name of another library that tfmem replaces or reaches into, and how it replaces one.

Each is checked when its library is imported. A release that has moved one then gives a message
about tfmem, and never a wrong figure. A script on a real device goes on, with an unknown verdict.
"""

import contextlib
import functools
import inspect
import pkgutil
import re
import sys
from collections.abc import Callable
from typing import Any

import wrapt

from tfmem.errors import BugError
from tfmem.worker.error_boundary import Hook, guarded, hooked, note_failure

KERAS_CONFIG = "keras.src.backend.config"  # which knows the backend before Keras has imported it

_TF = "tensorflow.python."
_CONTEXT = _TF + "eager.context:Context."
_FUNCTIONS = _TF + "eager.polymorphic_function."
_FILES = _TF + "lib.io._pywrap_file_io:"
_OPTIMIZER = "keras.src.optimizers.base_optimizer:BaseOptimizer."
_TRAINER = "keras.src.backend.tensorflow.trainer:Trainer|TensorFlowTrainer."  # by release
_JAX_TRAINER = "keras.src.backend.jax.trainer:Trainer|JAXTrainer."
_TORCH_TRAINER = "keras.src.backend.torch.trainer:Trainer|TorchTrainer."
_MODULE = "torch.nn.modules.module:Module."
_LOADER = "torch.utils.data.dataloader:DataLoader."
_C10D = "torch.distributed.distributed_c10d:"
_DISTRIBUTED = _TF + "distribute.input_lib:"
_VARIABLE = "keras.src.backend.common.variables:Variable|KerasVariable."
_QUANTIZERS = "keras.src.quantizers"
_OLDER_VJP = "jax._src.api:_vjp"  # which `grad` calls in JAX 0.7
_NEWER_RESET = "torch._C:_accelerator_resetPeakStats"
_KERASES = ("keras", "tf_keras")
_UNIQUE = ("unique", "unique_v2", "unique_with_counts", "unique_with_counts_v2")

# A method is named by the class that defines it: one inherited in its place would be another.
TARGETS = {
    "start_tensorflow": [_CONTEXT + "ensure_initialized"],
    "find_devices": [_CONTEXT + "_initialize_physical_devices"],
    "reset_peak": [_CONTEXT + "reset_memory_stats"],
    "read_peak": [_CONTEXT + "get_memory_info"],
    "stop_profiler": [_TF + "profiler.profiler_v2:stop", "tensorflow:profiler.experimental.stop"],
    "start_profiler": [
        _TF + "profiler.profiler_v2:start",
        "tensorflow:profiler.experimental.start",
    ],
    "make_variable": [_TF + "ops.resource_variable_ops:BaseResourceVariable.__init__"],
    "make_tensor": [_TF + "framework.constant_op:convert_to_eager_tensor"],
    "read_tensor": [_TF + "framework.ops:_EagerTensorBase._numpy"],
    "counting_op": [f"{_TF}ops.gen_array_ops:{name}" for name in ("where", *_UNIQUE)],
    "trace_graph": [_TF + "framework.func_graph:func_graph_from_py_func"],
    "call_function": [_FUNCTIONS + "polymorphic_function:Function.__call__"],
    "first_trace": [_FUNCTIONS + "polymorphic_function:Function._initialize"],
    "call_graph": [_FUNCTIONS + "concrete_function:ConcreteFunction._call_flat"],
    "enter_tape": ["tensorflow:GradientTape.__enter__"],
    "gradient": ["tensorflow:GradientTape.gradient"],
    **{
        name: [each + name for each in (_TRAINER, _JAX_TRAINER, _TORCH_TRAINER, "tf_keras:Model.")]
        for name in ("fit", "evaluate", "predict")
    },
    "keras_data": ["keras.src.trainers.epoch_iterator:EpochIterator.__init__"],
    "tf_keras_data": [
        "tf_keras.src.engine.data_adapter:DataHandler._configure_dataset_and_inferred_steps"
    ],
    **{
        f"{edge}_{what}": [f"{name}:callbacks.CallbackList.on_{event}_{edge}" for name in _KERASES]
        for what, event in (("epoch", "epoch"), ("batch", "train_batch"))
        for edge in ("begin", "end")
    },
    "count_updates": [
        _OPTIMIZER + "iterations",
        "tf_keras.src.optimizers.optimizer:_BaseOptimizer.iterations",
    ],
    "set_variable": [_VARIABLE + "assign"],
    "add_to_variable": [_VARIABLE + "assign_add", _VARIABLE + "assign_sub"],
    "end_prediction": [f"{name}:callbacks.CallbackList.on_predict_batch_end" for name in _KERASES],
    "join_predictions": [
        "keras.src.backend.tensorflow.trainer:potentially_ragged_concat",
        "tf_keras.src.engine.training:potentially_ragged_concat",
    ],
    "start_pass": [
        "tensorflow:data.Dataset.__iter__",
        _DISTRIBUTED + "DistributedDataset.__iter__",
        _DISTRIBUTED + "DistributedDatasetsFromFunction.__iter__",
    ],
    "make_batches": [f"tensorflow:data.Dataset.{kind}batch" for kind in ("", "padded_", "ragged_")],
    "collect_garbage": ["gc:collect"],
    "cache_data": ["tensorflow:data.Dataset.cache"],
    "limit_card": [_CONTEXT + "set_logical_device_configuration"],
    "checkpoint": ["tensorflow:recompute_grad"],
    "clear_session": [
        *(f"{name}:backend.clear_session" for name in _KERASES),
        "keras:utils.clear_session",
    ],
    "make_layer": ["keras:layers.Layer.__init__", "tf_keras:layers.Layer.__init__"],
    "call_layer": ["keras:layers.Layer.__call__", "tf_keras:layers.Layer.__call__"],
    "apply_gradients": [
        _OPTIMIZER + "apply_gradients",
        "tf_keras:optimizers.Optimizer.apply_gradients",
    ],
    "update_weights": [
        *(_OPTIMIZER + "apply", "keras:optimizers.LossScaleOptimizer.apply"),
        "tf_keras:optimizers.Optimizer.apply_gradients",
        "tf_keras:optimizers.legacy.Optimizer.apply_gradients",
    ],
    "update_each": [
        "keras.src.backend.tensorflow.optimizer:TFOptimizer._distributed_tf_update_step"
    ],
    "quantize_on_host": [
        f"{name}:abs_max_quantize" for name in (_QUANTIZERS, _QUANTIZERS + ".quantizers")
    ],
    "quantize_groups_on_host": [_QUANTIZERS + ":abs_max_quantize_grouped_with_zero_point"],
    "pack_on_host": [_QUANTIZERS + ":pack_int4"],
    "change_file": [
        *(_FILES + name for name in ("WritableFile", "CreateDir", "RecursivelyCreateDir")),
        *(_FILES + name for name in ("DeleteFile", "DeleteRecursively", "RenameFile")),
    ],
    "write_to_second": [
        *(_FILES + "CopyFile", _FILES + "RenameFile"),
        _TF + "checkpoint.checkpoint:TrackableSaver.save",
        _TF + "ops.gen_summary_ops:create_summary_file_writer",
    ],
    "start_jax": ["jax._src.xla_bridge:backends"],
    "find_jax_card": ["jax._src.hardware_utils:has_visible_nvidia_gpu"],
    "load_cuda_wheels": [f"jax_plugins.xla_cuda{n}:_load_nvidia_libraries" for n in (12, 13)],
    "compile_jax": ["jax._src.compiler:backend_compile_and_load"],
    "make_jitted": ["jaxlib._jax:pjit"],
    "run_jitted": ["jax._src.pjit:_pjit_call_impl_python"],
    "keep_jitted": ["jax._src.pjit:_get_fastpath_data"],
    "put_on_jax": ["jax._src.dispatch:_batched_device_put_impl"],
    "differentiate_jax": ["jax._src.api:vjp", _OLDER_VJP],
    "read_array": ["jax._src.array:ArrayImpl._value"],
    "join_hosts": ["jax._src.distributed:State.initialize"],
    "start_jax_profiler": ["jax._src.profiler:start_trace", "jax.profiler:start_trace"],
    "stop_jax_profiler": ["jax._src.profiler:stop_trace", "jax.profiler:stop_trace"],
    "call_statelessly": ["keras:layers.Layer.stateless_call"],
    "initialize_on_jax": ["keras.src.backend.jax.core:JaxVariable._initialize_with_initializer"],
    "make_keras_variable": [_VARIABLE + "__init__"],
    **{
        f"{kind}_on_batch": [f"{each}{kind}_on_batch" for each in (_JAX_TRAINER, _TORCH_TRAINER)]
        for kind in ("train", "test", "predict")
    },
    **{
        f"{kind}_batch_{edge}": [f"keras:callbacks.CallbackList.on_{kind}_batch_{edge}"]
        for kind in ("train", "test", "predict")
        for edge in ("begin", "end")
    },
    "hand_over_results": ["keras:callbacks.CallbackList._async_dispatch"],
    "start_torch": ["torch._C:_cuda_init"],
    "limit_torch": ["torch._C:_cuda_setMemoryFraction"],
    "reset_torch_peak": ["torch._C:_cuda_resetPeakMemoryStats", _NEWER_RESET],
    "record_history": ["torch.cuda.memory:_record_memory_history"],
    "make_module": [_MODULE + "__init__", _MODULE + "__setstate__"],
    "call_module": [_MODULE + "_call_impl"],
    "add_parameter": [_MODULE + "register_parameter"],
    "generate_text": ["transformers.generation.utils:GenerationMixin.generate"],
    "run_backward": ["torch.autograd:_engine_run_backward"],
    "make_optimizer": ["torch.optim.optimizer:Optimizer.__init__"],
    "make_loader": [_LOADER + "__init__"],
    "start_loader": [_LOADER + "__iter__"],
    "find_keys": ["torch._ops:_compute_keyset"],
    "skip_frame": ["torch._dynamo.trace_rules:check"],
    "compile_torch": ["torch._inductor.compile_fx:compile_fx"],
    "run_compiled_torch": ["torch._inductor.output_code:CompiledFxGraph.__call__"],
    "join_ranks": [_C10D + "init_process_group", "torch.distributed:init_process_group"],
    "run_ddp": ["torch.nn.parallel.distributed:DistributedDataParallel._pre_forward"],
    "gather_ranks": [f"torch.distributed:all_gather_{name}" for name in ("into_tensor", "single")],
    "make_group": [_C10D + "_new_process_group_helper"],
    "spawn_ranks": ["torch.multiprocessing.spawn:start_processes"],
    "set_trainer_up": ["transformers.training_args:TrainingArguments.__post_init__"],
    "begin_trainer": ["transformers.trainer_callback:CallbackHandler.on_train_begin"],
    "end_trainer_step": ["transformers.trainer_callback:CallbackHandler.on_step_end"],
    "feed_trainer": ["transformers.trainer:Trainer.get_batch_samples"],
    "push_with_git": ["huggingface_hub.repository:Repository.git_push"],
    "save_safetensors": ["safetensors:serialize_file"],
    "open_safetensors": ["transformers.modeling_tf_utils:safe_open"],
    "(used, or replaced on one object)": [
        _TF + "framework.op_callbacks:add_op_callback",
        _TF + "util.tf_stack:extract_stack",
        _TF + "framework.auto_control_deps_utils:get_read_only_resource_input_indices_graph",
        *(
            f"tensorflow:Operation.{name}"
            for name in ("_set_device", "_clear_attr", "_update_input")
        ),
        "tf_keras.src.optimizers.optimizer:_BaseOptimizer._update_step_xla",
        "keras.src.legacy.saving.saving_utils:model_from_config",
        "keras_hub.src.utils.preset_utils:get_preset_loader",
    ],
}
# Those that some tested release lacks, and those that are asked of a JAX of any version.
_OPTIONAL = {_OLDER_VJP, _NEWER_RESET} | {
    target
    for name in (
        *("quantize_groups_on_host", "pack_on_host", "feed_trainer", "gather_ranks"),
        *("start_jax", "make_jitted", "join_hosts", "initialize_on_jax", "hand_over_results"),
    )
    for target in TARGETS[name]
}

_ready: set[str] = set()  # libraries whose import has finished
_patches: list[tuple[str, Callable[[Any], Any]]] = []  # each target, and how to wrap its original


def patch(name: str, hook: Hook, is_vital: bool = False) -> None:
    """Sends each call of a target of this name to `hook`.

    A library that is not imported yet is patched when it is, since scripts set environment
    variables above their imports.
    """
    for target in TARGETS[name]:
        _patches.append((target, lambda original: hooked(original, hook, name, is_vital)))
        if _library(target) in _ready:
            _replace(*_patches[-1])


def patch_method(kind: type, name: str, hook: Hook) -> None:
    """As `patch`, for a class that is known only once a script has used it, or that inherits it."""
    original = getattr(kind, name)
    setattr(kind, name, functools.wraps(original)(hooked(original, hook, name)))


def after_import(module: str, action: Callable[[Any], None], is_vital: bool = False) -> None:
    wrapt.register_post_import_hook(guarded(action, f"import {module}", is_vital), module)


def _library(target: str) -> str:
    """The module whose import makes a target available."""
    return re.split("[.:]" if re.match("tensorflow|keras|tf_keras", target) else ":", target)[0]


def _find(target: str) -> tuple[Any, str] | None:
    """The owner of a target and its name there. One that is missing is noted as a failure."""
    if not _is_needed(target):
        return None
    module, _, path = target.partition(":")
    parent, _, attribute = path.rpartition(".")
    for name in parent.split("|"):
        with contextlib.suppress(ImportError, AttributeError):
            if attribute in vars(owner := pkgutil.resolve_name(f"{module}:{name}")):
                return owner, attribute
    if target not in _OPTIONAL:
        missing = BugError(f"it needs {module}.{path}, which is missing")
        note_failure(attribute, missing, is_fatal=True)
    return None


def _is_needed(target: str) -> bool:
    """Not those of another backend of Keras's, which it would take an import to find."""
    backend = re.match(r"keras\.src\.backend\.(tensorflow|jax|torch)", target)
    return not backend or backend[1] == sys.modules["keras"].backend.backend()


def _replace(target: str, wrap: Callable[[Any], Any]) -> None:
    if found := _find(target):
        held = getattr(*found)
        original: Any = held.fget if isinstance(held, property) else held
        stand_in: Any = functools.wraps(original)(wrap(original))
        with contextlib.suppress(ValueError, TypeError):  # a builtin has none
            stand_in.__signature__ = inspect.signature(original)  # which Keras reads
        setattr(*found, held.getter(stand_in) if isinstance(held, property) else stand_in)


def _check_and_patch(library: str, _: Any) -> None:
    for target in (each for targets in TARGETS.values() for each in targets):
        # Libraries import any JAX or PyTorch that they find, so these are checked only when used.
        if _library(target) == library and not target.startswith(
            ("jax", "torch", "transformers.t", "transformers.g")
        ):
            _find(target)
    _ready.add(library)
    for target, wrap in _patches:
        if _library(target) == library:
            _replace(target, wrap)


for _name in {_library(target) for targets in TARGETS.values() for target in targets}:
    after_import(_name, functools.partial(_check_and_patch, _name), is_vital=True)
