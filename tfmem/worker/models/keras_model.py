"""A Keras model: from a file, a function that builds one, or keras.applications."""

import importlib
import os
import re
import runpy
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import tensorflow as tf

from tfmem.capture.workload import Workload
from tfmem.device.size_errors import outcome_of
from tfmem.errors import TfmemError, UsageError
from tfmem.structs import replace
from tfmem.text import first_line, without_ansi
from tfmem.worker.models.subject import Batch, Subject

_KINDS_OF_KERAS = ("keras", "tf_keras")
IMAGE_SHAPE = (224, 224, 3)  # where a model leaves it open


def has_card() -> bool:
    """Keras 3 compiles with XLA by default only then."""
    return bool(tf.config.get_visible_devices("GPU"))


class KerasModel(Subject):
    _inputs: Any = None  # each one's shape and type, less the batch axis
    _outputs: Any = None
    compiled_loss: Any = None

    def _prepared(self, model: Any, loss: Any, shape: Any = None) -> Any:
        with self._users_fault():
            self._choose_loss(loss)
            self._inputs = self._describe_inputs(model, self.workload.input_shape or shape)
            if not model.built:
                model(self._arrays(self._inputs, 1, self.workload.seq_length))
        free = any(None in tuple(spec.shape) for spec in tf.nest.flatten(self._inputs))
        self.facts = replace(self.facts, takes_sequences=free)
        return model

    def _run_as_compiled(self, optimizer: Any, xla: Any) -> None:
        """Takes from Keras 3's `compile` the settings that no flag has chosen, as `fit` would."""
        if self.on_tf_keras or optimizer is None:
            return
        self.choose(xla=has_card() if xla == "auto" else bool(xla))
        if "optimizer" in self.workload.as_compiled:
            optimizer = self.keras.optimizers.get(optimizer)
            self.compiled_optimizer = getattr(optimizer, "inner_optimizer", optimizer)
            self.choose(optimizer=type(self.compiled_optimizer).__name__.lower())

    @contextmanager
    def _users_fault(self) -> Iterator[None]:
        """Turns errors into bad input, around the user's code and the user's values."""
        try:
            yield
        except Exception as error:
            if isinstance(error, TfmemError) or outcome_of(error) == "out_of_memory":
                raise
            # Keras puts a line for each enclosing layer above what went wrong.
            cause = re.sub("Exception encountered when calling .*", "", without_ansi(str(error)))
            raise UsageError(
                f"Cannot build {self.workload.model}: {type(error).__name__}: {first_line(cause)}"
            ) from None

    def _choose_loss(self, loss: Any) -> None:
        """The one loss that the model was compiled with. Without one, its outputs are averaged."""
        is_saved = isinstance(loss, dict) and "class_name" in loss
        if isinstance(loss, str) or callable(loss) or is_saved:
            self.compiled_loss = self.keras.losses.get(loss)

    def _describe_inputs(self, model: Any, shape: Any) -> Any:
        try:
            declared = model.input
        except (AttributeError, ValueError):
            declared = getattr(model, "inputs", None) or None
        if declared is None and shape is None:
            raise UsageError(
                f"{self.workload.model} does not declare its input. Give the shape of one "
                "sample, as in --input_shape=224,224,3."
            )
        if declared is None:
            return tf.TensorSpec(shape)
        if shape is not None and len(tf.nest.flatten(declared)) > 1:
            raise UsageError(f"{self.workload.model} has several inputs. Leave out --input_shape.")
        return tf.nest.map_structure(
            lambda each: tf.TensorSpec(shape or each.shape[1:], each.dtype), declared
        )

    @staticmethod
    def _arrays(specs: Any, size: int, length: int) -> Any:
        def array(spec: Any) -> Any:
            shape = [size, *(length if axis is None else axis for axis in spec.shape)]
            return np.broadcast_to(np.ones((), spec.dtype.as_numpy_dtype), shape)

        return tf.nest.map_structure(array, specs)

    def make_batch(self, workload: Workload) -> Batch:
        batch = {"inputs": self._arrays(self._inputs, workload.batch_size, workload.seq_length)}
        if workload.mode == "train" and self.compiled_loss is not None:
            shape = self._output_shape(workload.seq_length)
            name = getattr(self.compiled_loss, "__name__", type(self.compiled_loss).__name__)
            labels = tf.TensorSpec(shape[:-1] if "sparse" in name.lower() else shape)
            batch["labels"] = self._arrays(labels, workload.batch_size, workload.seq_length)
        return batch

    def _output_shape(self, length: int) -> Any:
        if self._outputs is None and (declared := getattr(self.model, "outputs", None)):
            is_open = self.workload.input_shape and None in tuple(declared[0].shape)[1:]
            self._outputs = None if is_open else declared[0].shape
        if self._outputs is None:
            batched = tf.nest.map_structure(
                lambda spec: tf.TensorSpec([None, *spec.shape], spec.dtype), self._inputs
            )
            self._outputs = tf.nest.flatten(self._output_specs(batched))[0].shape
        return [length if axis is None else axis for axis in self._outputs[1:]]

    def _output_specs(self, inputs: Any) -> Any:
        if self.workload.backend == "tensorflow":
            traced = tf.function(lambda inputs: self.model(inputs)).get_concrete_function(inputs)
            return traced.structured_outputs
        symbols = tf.nest.map_structure(
            lambda spec: self.keras.KerasTensor(tuple(spec.shape), spec.dtype.name), inputs
        )
        return self.model.compute_output_spec(symbols)

    def infer(self, batch: Batch) -> Any:
        return self.model(batch["inputs"], training=False)

    def loss(self, batch: Batch) -> Any:
        outputs = tf.nest.flatten(self.model(batch["inputs"], training=True))
        if self.compiled_loss is not None:
            # A Loss object's own reduction is refused under a strategy.
            call, predicted = getattr(self.compiled_loss, "call", self.compiled_loss), outputs[0]
            if not self.on_tf_keras:  # whose losses work in float32, whatever the model's type
                predicted = tf.cast(
                    predicted, getattr(self.compiled_loss, "dtype", self.keras.config.floatx())
                )
            outputs[0] = call(batch["labels"], predicted)
        terms = [*outputs, *self.model.losses]
        return tf.add_n([tf.cast(tf.reduce_mean(term), tf.float32) for term in terms])


class FromFile(KerasModel):
    def build(self) -> Any:
        self.keras = importlib.import_module("tf_keras" if self.source.needs_tf_keras else "keras")
        saved = _with_precision(self.source.saved, self.workload.precision)
        compiled = saved.pop("compile_config", None) or {}
        with self._users_fault():
            if not self.source.is_h5:
                model = self.keras.saving.deserialize_keras_object(saved, safe_mode=True)
            elif self.on_tf_keras:
                model = self.keras.models.model_from_config(saved)
            else:
                from keras.src.legacy.saving import saving_utils

                model = saving_utils.model_from_config(saved)
            if self.workload.pretrained:
                model.load_weights(self.source.path)
            self._run_as_compiled(compiled.get("optimizer"), compiled.get("jit_compile"))
        return self._prepared(model, compiled.get("loss"))


class FromApplication(KerasModel):
    def build(self) -> Any:
        self.keras, workload = importlib.import_module("keras"), self.workload
        if workload.task not in ("classification", "base"):
            raise UsageError(
                f"{workload.model} is a vision model. Use --task=classification or base."
            )
        self.keras.config.set_dtype_policy(workload.precision)
        has_head = workload.task == "classification"
        with self._users_fault():
            model = getattr(self.keras.applications, self.source.name)(
                **workload.config_overrides,
                include_top=has_head,
                weights="imagenet" if workload.pretrained else None,
                input_shape=workload.input_shape,
            )
        self.choose(xla=has_card())
        shape = IMAGE_SHAPE if None in model.input.shape[1:] else None
        return self._prepared(model, "sparse_categorical_crossentropy" if has_head else None, shape)


class FromFactory(KerasModel):
    def build(self) -> Any:
        module, function = self.source.module, self.source.function
        sys.path.insert(0, os.path.dirname(module) or os.getcwd())  # noqa: PTH109, PTH120
        is_file, precision = module.endswith(".py"), self.workload.precision
        with self._users_fault():
            names = runpy.run_path(module) if is_file else vars(importlib.import_module(module))
            if function not in names:
                raise UsageError(f"{module} has no function {function}. Name one after the colon.")
            for name in _KINDS_OF_KERAS if precision != "float32" else ():
                importlib.import_module(name).mixed_precision.set_global_policy(precision)
            made = names[function]()
        model, shape = made if isinstance(made, tuple) and len(made) == 2 else (made, None)
        loaded = [sys.modules[name] for name in _KINDS_OF_KERAS if name in sys.modules]
        self.keras = next((keras for keras in loaded if isinstance(model, keras.Model)), None)
        if self.keras is None:
            raise UsageError(
                f"{self.workload.model} returned {type(model).__name__}. Have it return a Keras "
                "model, or a model and its input's shape."
            )
        if self.on_tf_keras and self.workload.backend != "tensorflow":
            raise UsageError(f"{self.workload.model} is built on tf-keras. Leave out --backend.")
        self._run_as_compiled(getattr(model, "optimizer", None), model.jit_compile)
        return self._prepared(model, getattr(model, "loss", None), shape)


def _with_precision(saved: Any, precision: str) -> Any:
    """A copy of a saved config, in which each layer has this policy unless it is float32."""
    if isinstance(saved, list):
        return [_with_precision(each, precision) for each in saved]
    if not isinstance(saved, dict):
        return saved
    copy = {key: _with_precision(value, precision) for key, value in saved.items()}
    if precision != "float32" and "trainable" in copy and "dtype" in copy:
        copy["dtype"] = precision
    return copy
