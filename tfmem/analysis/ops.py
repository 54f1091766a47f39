"""What part an op plays in a step, and which kind of block a layer is."""

import functools
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tfmem.capture.records import Block, Category
from tfmem.job.protocol import SITE_SCOPE, OpNote, Role, Site
from tfmem.traces.op_names import (
    BACKWARD_SCOPE,
    LOOP_BODY,
    layer_of_scope,
    longest_prefix,
    without_wrappers,
)

OUTSIDE_LAYERS, COLLECTIVES = "(loss and outputs)", "(collectives)"

_CATEGORIES: dict[Role, Category] = {
    "forward": "activations",
    "backward": "temporaries",
    "gradient": "gradients",
    "update": "temporaries",
}
_OF_JAX = (
    "while",
    "body",
    "cond",
    "checkpoint",
    "rematted_computation",
    "closed_call",
    "shard_map",
)
_SITE = re.compile(rf"{SITE_SCOPE}(\d{{1,9}})")
_INPUT = re.compile(r"IteratorGetNext|RecvDone|^_Recv|^_EagerConst$")
_REWRITE = re.compile(
    r"(?:ArithmeticOptimizer|ConstantFolding)/(?:[A-Z]\w+?_(?:Internal_\d+_|(?:float|half|bfloat16)_)?)?"
)
_UPDATE = re.compile(
    r"(?:^|/)(?:(?:adam|adamw|adamax|nadam|adafactor|adagrad|adadelta|rmsprop|sgd|lamb|lion|ftrl"
    r"|adamweightdecay|loss_?scale_?optimizer|update)(?:_\d+)?/|ResourceApply)",
    re.IGNORECASE,
)
# In a dense layer the second operand is the weight, so its gradient is the second product.
_WEIGHT_GRADIENT = re.compile(
    r"(?:BackpropFilter|BiasAddGrad)(?:_\d+)?$|(?:Tensordot(?:_\d+)?/MatMul|dense\w*(?:/MatMul)?)"
    r"/MatMul_1$"
)
_BLOCKS: list[tuple[Block, re.Pattern[str]]] = [
    ("attention", re.compile(r"attention|attn|sa_layer_norm|/ln_1\b")),
    ("head", re.compile(r"classifier|pooler|head\b|predictions|mlm|qa_outputs|vocab_|score|loss")),
    ("embeddings", re.compile(r"embed|\bw[tp]e\b|\bshared\b")),
    ("feed-forward", re.compile(r"ffn|mlp|feed_?forward|(?:layers?|block|\bh)(?:_\._|\.)\d")),
    ("recurrent", re.compile(r"lstm|gru\b|rnn|bidirectional")),
    ("convolution", re.compile(r"conv")),
    ("feed-forward", re.compile(r"dense")),
]


class Placed(NamedTuple):
    category: Category
    layer: str
    shape: tuple[int, ...] | None = None
    dtype: str | None = None
    site: int | None = None


def place_op(op: str, notes: Mapping[str, OpNote]) -> Placed:
    """Where what an op allocates belongs: by the graph's notes, or else by the op's name."""
    written, op = op, _REWRITE.sub("", op)  # grappler names what it makes after what it replaced
    op = LOOP_BODY.sub("", op)
    if "accumulated_gradients" in op:
        return Placed("gradients", "")
    for name in (written, op, without_wrappers(op)):
        if name in notes:
            note = notes[name]
            category = "inputs" if is_input(op) else _CATEGORIES[note.role]
            return Placed(category, _shown(note.layer), note.shape, note.dtype, note.site)
    if is_input(op):
        return Placed("inputs", "")
    if parent := longest_prefix(op, notes):  # a piece of an op that was split
        note = notes[parent]
        return Placed(_CATEGORIES[note.role], _shown(note.layer), site=note.site)
    if _UPDATE.search(op):
        return Placed("temporaries", "")
    layer = layer_of_scope(BACKWARD_SCOPE.sub("", op).rpartition("/")[0])
    if BACKWARD_SCOPE.search(op) or "AddN" in op.rpartition("/")[2]:
        return Placed("gradients" if _WEIGHT_GRADIENT.search(op) else "temporaries", layer)
    return Placed("activations", layer)


def place_jax_op(op: str, sites: Sequence[Site], infers: bool) -> Placed:
    """By its name, in which JAX marks the backward pass and tfmem each call of a layer."""
    numbers = [int(each) for each in _SITE.findall(op) if int(each) < len(sites)]
    if not (numbers or infers) and "jvp(" not in op:
        return Placed("temporaries", "")
    category: Category = "gradients" if "transpose(" in op else "activations"
    site = numbers[-1] if numbers else None
    layer = sites[site].layer if site is not None else "/".join(_scopes_in(op))
    return Placed(category, layer or OUTSIDE_LAYERS, site=site)


def _scopes_in(op: str) -> list[str]:
    """Those of Flax's modules and of `jax.named_scope`, without JAX's own transformations."""
    parts = (
        re.sub(r"^(?:(?:jvp|transpose|vmap)\()+(.*?)\)+$", r"\1", each) for each in op.split("/")
    )
    return [
        each for each in list(parts)[:-1] if re.fullmatch(r"[\w.]+", each) and each not in _OF_JAX
    ]


def without_sites(op: str) -> str:
    return re.sub(r"(?<=/)/+", "", _SITE.sub("", op)) if SITE_SCOPE in op else op


def is_input(op: str) -> bool:
    return bool(_INPUT.search(op))


def _shown(layer: str) -> str:
    return OUTSIDE_LAYERS if layer == "." else layer


class BlockFinder:
    """The kind of block at a path, from the names and classes of the layers along it."""

    def __init__(self, layer_classes: Mapping[str, str]) -> None:
        self._classes = layer_classes
        self._by_name = functools.cache(self._find)
        self._convolves = any("Conv" in name for name in layer_classes.values())

    def find(self, layer: str, shape: tuple[int, ...] | None) -> Block:
        """In a conv net, what normalises, activates or pools a feature map is of its block."""
        block = self._by_name(layer)
        in_layer = layer and layer != OUTSIDE_LAYERS
        is_map = self._convolves and in_layer and (shape is None or len(shape) > 2)
        return "convolution" if block == "other" and is_map else block

    def _find(self, layer: str) -> Block:
        parts = [part for part in layer.split("/") if not part.startswith("use ")]
        paths = ("/".join(parts[: depth + 1]) for depth in range(len(parts)))
        words = " ".join(["/".join(parts), *(self._classes.get(path, "") for path in paths)])
        return next((block for block, pattern in _BLOCKS if pattern.search(words.lower())), "other")
