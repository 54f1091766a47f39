"""Findings on why a peak is far higher than it need be, where the fix is not a smaller batch."""

import math
import re
from collections.abc import Iterator

from tfmem.analysis import groups
from tfmem.analysis.batch_share import following_the_batch, size_of_one
from tfmem.analysis.finding import Finding, of_peak
from tfmem.capture.records import Capture, Device, Tensor
from tfmem.capture.scripts import Clues, ScriptPhase
from tfmem.keras_arguments import KERAS_BATCH_SIZE
from tfmem.units import MIB, format_share, format_size

_LEAST_BYTES, _LEAST_SHARE = 64 * MIB, 0.25  # of the peak
_MUCH_HOST_MEMORY = 1024 * MIB
_LEAST_LARGE_CALL = 128  # samples
_TRAINING = ("fit", "training")
# TensorFlow's `pfor` and JAX's `vmap` of a derivative, unless a loop takes it a part at a time.
_VECTORISED = re.compile(r"^(?:(?!while).)*?(?:\bpfor/|vmap\((?:transpose\()?jvp\()")
_FROM_ROWS = re.compile(r"UnsortedSegmentSum|scatter|gather", re.IGNORECASE)
_EAGER = {
    "run_eagerly": ("`run_eagerly=True`", "Compile with `run_eagerly=False`."),
    "run_functions_eagerly": (
        "`tf.config.run_functions_eagerly(True)`",
        "Remove that call, or make it `tf.config.run_functions_eagerly(False)`.",
    ),
    "disable_jit": (
        "JAX's `disable_jit`",
        'Turn that off: `jax.config.update("jax_disable_jit", False)`.',
    ),
    "no_jit": (
        "`jit_compile` off",
        "Keras turns it off for a model with a layer such as `RandomRotation` or `RandomZoom`: "
        "move those to the data set's `map`, and compile with `jit_compile=True`.",
    ),
    "no_function": (
        "no `tf.function`",
        "Put the step in a function, under `@tf.function(jit_compile=True)`.",
    ),
}


def _matters(size: float, device: Device) -> bool:
    return size >= max(_LEAST_BYTES, device.peak_bytes * _LEAST_SHARE)


def _clues(capture: Capture) -> Clues:
    return capture.script.clues if capture.script else Clues()


def _phases(capture: Capture) -> list[ScriptPhase]:
    """From the highest peak down."""
    phases = capture.script.telling_phases if capture.script else []
    return sorted(phases, key=lambda each: -each.peak_bytes)


def _working(capture: Capture) -> list[Tensor]:
    """What a step makes of its batch."""
    return [each for each in following_the_batch(capture) if each.category != "inputs"]


def _have_an_axis_of(length: int, tensors: list[Tensor]) -> bool:
    """Whether most of those with a known shape do. An axis may have been merged with another."""
    shaped = [each for each in tensors if each.shape]
    alike = (t for t in shaped if any(axis % length == 0 for axis in t.shape or ()))
    return groups.total(alike) >= groups.total(shaped) / 2


def eager_training(capture: Capture) -> Iterator[Finding]:
    device, size = groups.telling_device(capture), groups.total(_working(capture))
    for phase in _phases(capture)[:1] if _matters(size / 2, device) else ():
        if phase.eager_by and phase.kind in _TRAINING and not any(vectorised_jacobian(capture)):
            switch, fix = _EAGER[phase.eager_by]
            text = (
                f"With {switch}, {phase.name} runs eagerly, and keeps every op's result for the "
                f"backward pass: {of_peak(size, device)}. A compiled step fuses most away. {fix}"
            )
            yield Finding("eager_training", text, size / 2)  # as how much it saves is not known


def oversized_call(capture: Capture) -> Iterator[Finding]:
    call, phases, device = (
        _clues(capture).largest_call,
        _phases(capture),
        groups.telling_device(capture),
    )
    if not (call and phases and call.batch >= _LEAST_LARGE_CALL and capture.script):
        return
    trained = max((each.peak_bytes for each in phases if each.kind in _TRAINING), default=0)
    is_one_call = device.peak_bytes > 2 * trained if trained else phases[0].steps <= 2
    working, usual = _working(capture), capture.script.batch_size or call.batch
    size = groups.total(working) - groups.outputs_held(capture, phases[0])
    if is_one_call and _matters(size, device) and _have_an_axis_of(call.batch, working):
        batch = usual if 4 * usual <= call.batch else KERAS_BATCH_SIZE
        way = f"`model.predict(x, batch_size={batch})` and `model.evaluate` do"
        if "keras" not in capture.versions and capture.backend == "torch":
            way = f"`torch.cat([model(part) for part in x.split({batch})])` does"
        text = (
            f"One call at {call.where} takes {call.batch:,} samples at once, and "
            f"{of_peak(size, device)} for them. Give it them in batches, as {way}."
        )
        yield Finding("oversized_call", text, size * (1 - batch / call.batch))


def padding(capture: Capture) -> Iterator[Finding]:
    if not (found := _clues(capture).padding):
        return
    device, working = groups.telling_device(capture), _working(capture)
    cuts_none = found.longest <= found.length / 2
    enough = 1 << ((found.longest if cuts_none else found.usual) - 1).bit_length()
    size = int(groups.total(working) * (1 - enough / found.length))
    if found.share > 0.5 and _matters(size, device) and _have_an_axis_of(found.length, working):
        where = next((f" to {each.name}" for each in _phases(capture)[:1] if each.where), "")
        lengths = f"the longest has {found.longest:,}"
        lengths += "" if cuts_none else f", but 95% have at most {found.usual:,}"
        text = (
            f"{format_share(round(found.share * 1000), 1000)} of the input{where} is padding: of "
            f"the samples seen, each padded to {found.length:,}, {lengths}. A length "
            f"of {enough:,} is assumed to save {of_peak(size, device)}. Where they are padded, "
            f"set `sequence_length={enough}`, or `maxlen` or `max_length`."
        )
        yield Finding("padding", text, size)


def vectorised_jacobian(capture: Capture) -> Iterator[Finding]:
    device = groups.telling_device(capture)
    held = [each for each in _working(capture) if _VECTORISED.search(each.op)]
    if _matters((size := groups.total(held)) / 2, device):
        fix = "`tape.jacobian(y, x, experimental_use_pfor=False, parallel_iterations=8)` in a "
        fix += "`tf.function`, or use `tf.map_fn` in place of `tf.vectorized_map`"
        if capture.backend == "jax":
            fix = "`jax.lax.map(f, rows, batch_size=8)` in place of `vmap`, `jacrev` or `jacfwd`"
        text = (
            f"A vectorised Jacobian{groups.line_of(held)} runs a pass for every output at once: "
            f"{of_peak(size, device)}. Take a few at a time, with {fix}."
        )
        yield Finding("vectorised_jacobian", text, size)


def _with_its_size(weight: Tensor, capture: Capture) -> list[Tensor]:
    """The weight, its gradient, its optimizer's slots and the temporaries of its update."""
    varying = set(map(id, following_the_batch(capture)))
    fixed = (each for each in groups.telling_device(capture).tensors if id(each) not in varying)
    return [each for each in fixed if size_of_one(each) == size_of_one(weight)]


def _weights(device: Device) -> list[Tensor]:
    return [each for each in device.tensors if each.category == "weights" and each.shape]


def huge_weight(capture: Capture) -> Iterator[Finding]:
    device = groups.telling_device(capture)
    weight = max(weights := _weights(device), key=size_of_one, default=None)
    # A published model's shape is not the user's to change.
    is_published = capture.model.vocab_size or "keras-hub" in capture.versions
    if not weight or not weight.shape or is_published or weight.count > 1:
        return
    size, share = (
        groups.total(_with_its_size(weight, capture)),
        (weight.bytes, groups.total(weights)),
    )
    if share[0] < share[1] * 0.6 or not _matters(size / 2, device):
        return
    if weight.block == "embeddings" and any(dense_gradient(capture)):
        return  # which has the cheaper fix
    rows, columns = math.prod(weight.shape[:-1]), weight.shape[-1]
    narrow = max(min(rows, columns) // 16, 1)
    if capture.versions and not {"keras", "tf-keras"} & capture.versions.keys():
        fix = f"Factor it into two, of {[rows, narrow]} and {[narrow, columns]}."
    elif weight.block == "embeddings":
        fix = f"Narrow it, or hash the ids into fewer rows: `keras.layers.Hashing({rows // 8})`."
    elif rows > columns and {"Flatten", "Reshape"} & {*device.layer_classes.values()}:
        fix = (
            "It takes a whole flattened feature map. In place of `Flatten()`, pool that with "
            "`keras.layers.GlobalAveragePooling2D()`, or its 1D or 3D kind."
        )
    else:
        fix = f"Factor it, by putting `keras.layers.Dense({narrow}, use_bias=False)` before it."
    text = (
        f"One weight, {weight.op} {list(weight.shape)}{groups.line_of([weight])}, is "
        f"{format_share(*share)} of the model. With its copies, such as its gradient and the "
        f"optimizer's state, it takes {of_peak(size, device)}, whatever the batch. {fix}"
    )
    yield Finding("huge_weight", text, size)


def dense_gradient(capture: Capture) -> Iterator[Finding]:
    if capture.backend != "tensorflow":  # as no other has a sparse gradient to keep
        return
    device = groups.telling_device(capture)
    tables = {each.shape: each for each in _weights(device) if each.block == "embeddings"}
    made = (each for each in device.tensors if each.category in ("gradients", "temporaries"))
    dense = [each for each in made if each.shape in tables and _FROM_ROWS.search(each.op)]
    slots = groups.total(
        t for t in device.tensors if t.category == "optimizer" and t.shape in tables
    )
    if dense and _matters((size := groups.total(dense)) + slots, device) and size >= _LEAST_BYTES:
        table = tables[max(dense, key=size_of_one).shape]
        state = f", and its state for the tables takes {format_size(slots)} more" if slots else ""
        fix = 'Plain SGD changes only those rows: `model.compile("sgd", ..., jit_compile=False)`.'
        text = (
            f"A batch uses few rows of the embedding {table.op}{groups.line_of([table])}, but the "
            f"update makes a dense gradient of all {(table.shape or [0])[0]:,}: "
            f"{of_peak(size, device)}{state}. {fix}"
        )
        yield Finding("dense_gradient", text, size + slots)


def second_model(capture: Capture) -> Iterator[Finding]:
    copy, device = _clues(capture).idle_copy, groups.telling_device(capture)
    held = device.peak["weights"] + device.peak["optimizer"]
    if copy and _matters(copy.bytes, device) and held > copy.bytes * 1.2:
        text = (
            f"There are two copies of the model. The one from {copy.first} is no longer used, but "
            f"still holds {of_peak(copy.bytes, device)} when the other is made at {copy.second}. "
            "Use `model.load_weights(path)` in place of a new model, or first run "
            "`del model; keras.backend.clear_session()`."
        )
        yield Finding("second_model", text, copy.bytes)


def state_not_donated(capture: Capture) -> Iterator[Finding]:
    found, device = _clues(capture).undonated, groups.telling_device(capture)
    if found and _matters(2 * found.bytes, device):
        text = (
            f"`{found.function}`, called at {found.where}, returns a new state while the old one "
            f"is still held, and that second copy takes {of_peak(found.bytes, device)}. Let it "
            f"reuse the memory: give its `jit` the argument `donate_argnums={found.arguments}`."
        )
        yield Finding("state_not_donated", text, found.bytes)


def callback_host_memory(capture: Capture) -> Iterator[Finding]:
    copy = _clues(capture).host_copy
    if not copy or copy.bytes < _MUCH_HOST_MEMORY:
        return
    size = f"{format_size(copy.bytes)} of the host's memory (assumed, from the weights' shapes)"
    text = {
        "histograms": f"TensorBoard's histograms, in fit at {copy.where}, make a float64[N, 30] "
        f"array of each weight of N values, and so take {size} at the end of an epoch. Turn them "
        "off: `keras.callbacks.TensorBoard(log_dir, histogram_freq=0)`.",
        "best_weights": f"EarlyStopping, in fit at {copy.where}, keeps the best weights and copies "
        f"the next best beside them, which takes {size}. In place of `restore_best_weights`, use "
        "`keras.callbacks.ModelCheckpoint(path, save_best_only=True)`.",
    }[copy.kind]
    yield Finding("callback_host_memory", text, copy.bytes)


BEYOND_THE_BATCH = ("oversized_call", "vectorised_jacobian")  # whose size the batch does not set
RULES = [
    eager_training,
    oversized_call,
    padding,
    vectorised_jacobian,
    dense_gradient,
    huge_weight,
    second_model,
    state_not_donated,
    callback_host_memory,
]
