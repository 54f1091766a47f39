"""A SavedModel, run as the graph that it holds. No Python of the file's is run."""

import re
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import keras
import tensorflow as tf
from google.protobuf.message import DecodeError
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

from tfmem.errors import UsageError
from tfmem.job.keras_files import runs_code
from tfmem.structs import replace
from tfmem.worker.models.keras_model import KerasModel
from tfmem.worker.models.subject import Batch

_REACHES_OUT = re.compile(r"PyFunc|^WriteFile$|^Print|^Debug|Rpc|Summary(File|Db)Writer|ToTFRecord")
_SAVES = re.compile(r"^Save|^MergeV2Checkpoints$")


def _refuse_code(path: str) -> None:
    try:
        saved = SavedModel.FromString(Path(path, "saved_model.pb").read_bytes())
    except DecodeError:
        raise UsageError(f"{path} is cut short or is not a SavedModel. Export it again.") from None
    for graph in (each.graph_def for each in saved.meta_graphs):
        functions = [(each.signature.name, each.node_def) for each in graph.library.function]
        for name, nodes in [("", graph.node), *functions]:
            is_saver = not name or "_traced_save" in name  # which every one has, and none calls
            for node in nodes:
                if _REACHES_OUT.search(node.op) or (_SAVES.search(node.op) and not is_saver):
                    raise runs_code(path, f"{node.op} op")


class FromSavedModel(KerasModel):
    keras = keras

    def build(self) -> Any:
        _refuse_code(self.source.path)
        with self._users_fault():
            self._loaded = loaded = tf.saved_model.load(self.source.path)
        if not loaded.signatures:
            raise UsageError(f"{self.workload.model} has no signature to call. Export it with one.")
        self._serve = loaded.signatures.get("serving_default") or next(
            iter(loaded.signatures.values())
        )
        specs = self._serve.structured_input_signature[1]
        if any(
            not (each.dtype.is_numeric or each.dtype.is_bool) or not each.shape.rank
            for each in specs.values()
        ):
            raise UsageError(
                f"{self.workload.model} takes something other than batches of numbers. Measure a "
                "script that feeds it, with `tfmem run`."
            )
        for size in {each.shape[0] for each in specs.values()} - {None, self.workload.batch_size}:
            raise UsageError(
                f"{self.workload.model} was saved for one batch. Add --batch_size={size}."
            )
        self._training = self._training_graph()
        self.choose(mode="train" if self._training else "infer")
        if self.workload.mode == "train" and not self._training:
            raise UsageError(
                f"{self.workload.model} holds only a graph for inference. Use --mode=infer, or "
                "give the model as a .keras file."
            )
        weights = list(getattr(loaded, "variables", None) or self._serve.variables)
        trainable = [each for each in weights if each.trainable]
        model = SimpleNamespace(
            input=specs,
            built=True,
            weights=weights,
            trainable_weights=trainable,
            trainable_variables=trainable,
        )
        chosen = self.facts.compiled_with | {"pretrained": True}
        self.facts = replace(self.facts, compiled_with=chosen)
        return self._prepared(model, None)

    def _training_graph(self) -> tuple[Any, Any] | None:
        """The call that Keras 2 traced with training=True, and how its inputs are nested."""
        call = getattr(self._loaded, "__call__", None)  # noqa: B004
        for each in getattr(call, "concrete_functions", ()):
            inputs, *rest = each.structured_input_signature[0] or [None]
            if rest[:1] == [True]:
                return call, inputs
        return None

    def infer(self, batch: Batch) -> Any:
        return self._serve(**batch["inputs"])

    def loss(self, batch: Batch) -> Any:
        assert self._training
        call, specs = self._training
        unused = dict(batch["inputs"])

        def fitting(spec: Any) -> Any:
            names = sorted(unused, key=lambda name: name != spec.name)
            return unused.pop(next(name for name in names if spec.is_compatible_with(unused[name])))

        outputs = tf.nest.flatten(call(tf.nest.map_structure(fitting, specs), True, None))
        return tf.add_n([tf.cast(tf.reduce_mean(each), tf.float32) for each in outputs])
