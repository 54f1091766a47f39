"""One of transformers' own PyTorch classes. It has a `Subject`'s methods, and needs no Keras."""

import contextlib
import math
from collections.abc import Iterable
from typing import Any

import torch
import transformers

from tfmem.capture.records import ModelFacts
from tfmem.capture.workload import Workload
from tfmem.device.size_errors import outcome_of
from tfmem.errors import UsageError
from tfmem.job.architectures import hub_id
from tfmem.job.configs import local_config
from tfmem.job.shardings import torch_setup_code
from tfmem.job.source import TorchModel
from tfmem.remedies import pytorch
from tfmem.structs import replace
from tfmem.text import first_line
from tfmem.worker.keras.config_facts import facts_of_config
from tfmem.worker.models import hub_batches, hub_classes

_OPTIMIZERS = {"adam": "Adam", "adamw": "AdamW", "sgd": "SGD", "adafactor": "Adafactor"}


class FromTorchClass:
    infers_before_training = False

    def __init__(self, workload: Workload, source: TorchModel) -> None:
        name = hub_classes.model_class_name(workload, source.config["model_type"])
        self.workload, self._class = workload, getattr(transformers, name)
        self._config = hub_classes.build_config(workload, source.config)
        self._takes_text = self._class.main_input_name == "input_ids"
        if not (self._takes_text or self._class.main_input_name == "pixel_values"):
            raise UsageError(
                f"tfmem can make up only text and images, and {name} takes "
                f"{self._class.main_input_name}. Measure a script of yours with `tfmem run`."
            )
        self.facts = facts_of_config(self._config, self._takes_text)
        self._dtype = getattr(torch, workload.precision.removeprefix("mixed_"))
        self._is_mixed = workload.precision.startswith("mixed_")
        self.model: Any = None
        self.optimizer: Any = None

    def load(self) -> None:
        model, workload = self._built(), self.workload
        if workload.recompute:
            pytorch.recompute(model)
        if workload.lora_rank:
            model = _with_lora(model, workload)
        weights = [*model.parameters(), *model.buffers()]
        trained = [each for each in weights if each.requires_grad]
        self.facts = replace(
            self.facts,
            parameters=_count(model.parameters()),
            trainable_parameters=_count(trained),
            weight_bytes=_bytes(weights),
            trainable_bytes=_bytes(trained),
        )
        del weights, trained
        names = {"model": model.train(workload.mode == "train")}
        is_shared = torch.distributed.is_initialized() and workload.mode == "train"
        is_sharded = workload.sharding != "replicate"
        exec(
            torch_setup_code(workload.sharding) if is_shared or is_sharded else "model.cuda()",
            names,
        )
        self.model = names["model"]

    def _built(self) -> Any:
        torch.set_default_dtype(torch.float32 if self._is_mixed else self._dtype)
        try:
            if not self.workload.pretrained:
                return self._class(self._config)
            path = local_config(self.workload.model)
            source = str(path.parent) if path else hub_id(self.workload.model)
            model = self._class.from_pretrained(source, config=self._config)
            return model.to(torch.get_default_dtype())
        except Exception as error:
            if outcome_of(error):
                raise
            raise UsageError(f"Cannot build {self.workload.model}: {first_line(error)}") from None
        finally:
            torch.set_default_dtype(torch.float32)

    def build_optimizer(self) -> None:
        name = "adafactor" if self.workload.lighter_optimizer else self.workload.optimizer
        trained = [each for each in self.model.parameters() if each.requires_grad]
        self.optimizer = getattr(torch.optim, _OPTIMIZERS[name])(trained, lr=3e-5)
        is_scaled = self.workload.precision == "mixed_float16"
        self._scaler = torch.amp.GradScaler(enabled=is_scaled)

    def make_batch(self, workload: Workload) -> dict[str, Any]:
        config = self._config
        if self._takes_text:
            inputs: dict[str, Any] = dict.fromkeys(["input_ids", "attention_mask"])
        else:
            side = getattr(config, "image_size", hub_batches.IMAGE_SIZE)
            sides = (side, side) if isinstance(side, int) else tuple(side)
            inputs = {"pixel_values": ((getattr(config, "num_channels", 3), *sides), "float32")}
        return hub_batches.make_batch(config, inputs, workload)

    def _cast(self) -> Any:
        return torch.autocast("cuda", self._dtype) if self._is_mixed else contextlib.nullcontext()

    def infer(self, batch: dict[str, Any]) -> Any:
        with self._cast():
            return self.model(**batch)

    def generate(self, batch: dict[str, Any]) -> Any:
        """Greedily, and with no token that ends it early."""
        given = dict(batch)
        length = given.pop("generated").shape[1]
        options = {"do_sample": False, "num_beams": 1, "eos_token_id": None, "pad_token_id": 0}
        with self._cast():
            return self.model.generate(**given, max_length=length, **options)

    def train(self, batch: dict[str, Any]) -> None:
        """The gradients are dropped after the update, as by transformers' `Trainer`."""
        size = -(-len(next(iter(batch.values()))) // self.workload.gradient_accumulation)
        try:
            for _ in range(min(self.workload.gradient_accumulation, 2)):  # the rest are the same
                with self._cast():
                    loss = self.model(**{name: each[:size] for name, each in batch.items()})[0]
                self._scaler.scale(loss.mean()).backward()
            self._scaler.step(self.optimizer)
            self._scaler.update()
        except BaseException:
            self._scaler = torch.amp.GradScaler(enabled=self._scaler.is_enabled())
            raise
        finally:
            self.optimizer.zero_grad()

    def describe(self) -> ModelFacts:
        states = self.optimizer.state.values() if self.optimizer else ()
        held = _bytes(each for state in states for each in state.values() if torch.is_tensor(each))
        return replace(self.facts, optimizer_bytes=held or None)


def _with_lora(model: Any, workload: Workload) -> Any:
    """On the layers that PEFT chooses for the architecture."""
    import peft

    try:
        return peft.get_peft_model(model, peft.LoraConfig(r=workload.lora_rank))
    except ValueError as error:
        raise UsageError(f"PEFT cannot add LoRA to {workload.model}: {first_line(error)}") from None


def _count(tensors: Iterable[Any]) -> int:
    return sum(math.prod(each.shape) for each in tensors)


def _bytes(tensors: Iterable[Any]) -> int:
    return sum(math.prod(each.shape) * each.element_size() for each in tensors)
