"""With real arithmetic on the CPU, each remedy gives what the plain step gives."""

import graphlib
import importlib

import numpy as np
import pytest
from support import slow

import tfmem


def small_bert(task="MaskedLM", dropout=0.2):
    import tensorflow as tf
    import tf_keras
    import transformers

    tf_keras.utils.set_random_seed(1)
    config = transformers.BertConfig(
        num_hidden_layers=2,
        hidden_size=16,
        num_attention_heads=2,
        intermediate_size=32,
        vocab_size=50,
        initializer_range=0.3,
        hidden_dropout_prob=dropout,
        attention_probs_dropout_prob=dropout,
    )
    model = getattr(transformers, f"TFBertFor{task}")(config)
    model.build_in_name_scope()
    random = np.random.default_rng(0)
    ids = random.integers(5, 50, (7, 12), dtype=np.int32)
    labels = np.where(random.random(ids.shape) < 0.25, ids, -100)
    return model, {"input_ids": tf.constant(ids), "labels": tf.constant(labels)}


def differentiated(loss_fn, model):
    import tensorflow as tf

    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(loss_fn())
    return loss, tape.gradient(loss, model.trainable_variables)


def numbers(step, graph):
    import tensorflow as tf

    tf.random.set_seed(7)
    loss, gradients = (tf.function(step) if graph else step)()
    dense = [tf.convert_to_tensor(each).numpy().ravel() for each in gradients if each is not None]
    return np.concatenate([[loss.numpy()], *dense])


def plain_and_remedied(remedy, graph):
    import tensorflow as tf

    from tfmem import remedies

    # Parts of a batch cannot draw the dropout mask that the whole would.
    model, batch = small_bert(dropout=0.0 if remedy == "gradient_accumulation" else 0.2)

    def loss_fn(batch):
        return model(batch, training=True).loss

    def plain():
        return differentiated(lambda: loss_fn(batch), model)

    def masked_logits():
        return differentiated(lambda: remedies.masked_lm_loss(model, batch), model)

    def gradient_accumulation():
        return remedies.accumulate_gradients(
            loss_fn,
            batch,
            model.trainable_variables,
            parts=3,
            weight_fn=lambda part: tf.math.count_nonzero(part["labels"] != -100),
        )

    before = numbers(plain, graph)
    if remedy == "recompute":
        assert len(remedies.recompute(model)) == 2
    steps = {"masked_logits": masked_logits, "gradient_accumulation": gradient_accumulation}
    return before, numbers(steps.get(remedy, plain), graph)


@pytest.mark.parametrize("graph", [False, *slow(True)], ids=["eager", "graph"])
@pytest.mark.parametrize("remedy", ["masked_logits", "recompute", "gradient_accumulation"])
def test_the_loss_and_gradients_are_the_plain_steps(on_card, remedy, graph):
    plain, remedied = on_card(plain_and_remedied, remedy, graph, count=0)
    assert np.abs(plain[1:]).max() > 0.01
    np.testing.assert_allclose(remedied, plain, rtol=1e-4, atol=1e-5)


def too_few_positions():
    from tfmem.remedies import masked_lm_loss

    try:
        masked_lm_loss(*small_bert(), positions=1)
    except Exception as error:
        return str(error)
    return ""


def test_no_label_is_dropped_in_silence(on_card):
    assert "more labels than `positions`" in on_card(too_few_positions, count=0)


def recompute_noise():
    import keras
    import tensorflow as tf

    from tfmem.remedies import recompute

    noise = keras.layers.Lambda(lambda x: x * tf.random.uniform([4]))
    block = keras.Sequential([keras.layers.Dense(4), noise])
    model = keras.Sequential([keras.Input([4]), block])
    recompute(model, layers=[block])
    tf.function(lambda: differentiated(lambda: model(tf.ones([2, 4]), training=True), model))()


def test_randomness_that_cannot_be_repeated_is_refused(on_card):
    with pytest.raises(tfmem.UsageError, match="wrong gradients"):
        on_card(recompute_noise, count=0)


def after_updates(name, shared=False):
    import tensorflow as tf
    import tf_keras

    from tfmem.remedies import LeanAdafactor
    from tfmem.worker.backends.tensorflow.graph_notes import total_bytes
    from tfmem.worker.models.shared_updates import share_updates

    random = np.random.default_rng(0)
    shapes = [(40, 30), (40, 30), (30,), (2, 6, 5)]
    weights = [tf.Variable(random.normal(size=shape).astype("float32")) for shape in shapes]
    kind = LeanAdafactor if name == "lean" else getattr(tf_keras.optimizers, name)
    optimizer = kind(learning_rate=0.05)
    optimizer.build(weights)
    if shared:
        optimizer.jit_compile = True
        share_updates(optimizer)
    for _ in range(3):
        optimizer.apply_gradients([(tf.sin(weight), weight) for weight in weights])
    return np.concatenate([w.numpy().ravel() for w in weights]), total_bytes(optimizer.variables)


def test_lean_adafactor_takes_the_same_steps_with_far_less_state(on_card):
    (lean, lean_bytes), (full, full_bytes) = (
        on_card(after_updates, name, count=0) for name in ("lean", "Adafactor")
    )
    np.testing.assert_allclose(lean, full, rtol=1e-5, atol=1e-6)
    assert lean_bytes < full_bytes / 10


def test_a_shared_update_moves_each_weight_by_its_own_slots(on_card):
    shared, own = (on_card(after_updates, "Adam", shared, count=0)[0] for shared in (True, False))
    np.testing.assert_allclose(shared, own, rtol=1e-4, atol=1e-5)


def small_net(keras, shape):
    """A residual net with batch normalisation and dropout, or a transformer with a padding mask."""
    layers = keras.layers
    keras.utils.set_random_seed(0)
    if shape == "resnet":
        inputs = keras.Input([8, 8, 3])
        x = layers.Conv2D(4, 1)(inputs)
        for _ in range(6):
            inner = layers.ReLU()(layers.BatchNormalization()(layers.Conv2D(4, 3, 1, "same")(x)))
            x = x + layers.Dropout(0.3, seed=1)(inner)
        return keras.Model(inputs, layers.Dense(1)(layers.GlobalAveragePooling2D()(x)))
    inputs = keras.Input([6], dtype="int32")
    x = layers.Embedding(10, 8, mask_zero=True)(inputs)
    for _ in range(4):
        attended = layers.Dropout(0.2, seed=1)(layers.MultiHeadAttention(2, 4)(x, x))
        x = layers.LayerNormalization()(layers.Add()([x, attended]))
    return keras.Model(inputs, layers.Dense(1)(layers.GlobalAveragePooling1D()(x)))


def after_fitting(name, shape, remedy):
    keras = importlib.import_module(name)
    from tfmem import remedies

    model, random = small_net(keras, shape), np.random.default_rng(0)
    x = random.normal(size=(8, 8, 8, 3)) if shape == "resnet" else random.integers(0, 3, (8, 6)) * 4
    x[:, 0] += 1
    model.compile(keras.optimizers.SGD(0.01), "mse", jit_compile=False)
    before = model.get_weights()
    if remedy:
        remedies.recompute(model)
    history = model.fit(x, random.normal(size=8), 4, shuffle=False, verbose=0)
    changes = [(new - old).ravel() for new, old in zip(model.get_weights(), before, strict=True)]
    return np.concatenate([history.history["loss"], *changes])


@pytest.mark.parametrize("shape", ["resnet", "transformer"])
@pytest.mark.parametrize("keras", ["keras", "tf_keras"])
def test_recomputing_a_functional_model_changes_no_number(on_card, keras, shape):
    plain, recomputed = (on_card(after_fitting, keras, shape, on, count=0) for on in (False, True))
    assert np.abs(plain[1:]).max() > 0.001
    np.testing.assert_allclose(recomputed, plain, rtol=1e-3, atol=1e-5)


def reads_that_race_with_an_update(name, shape):
    """In the graph that TensorFlow runs, once it has optimised it."""
    from tensorflow.python.eager import context

    from tfmem import remedies

    keras = importlib.import_module(name)
    model = small_net(keras, shape)
    model.compile(keras.optimizers.SGD(0.01), "mse", jit_compile=False)
    remedies.recompute(model)
    with context.collect_graphs(optimized=True) as graphs:
        model.train_on_batch(np.ones((4, *model.input.shape[1:]), "int32"), np.ones(4))
    nodes = max(graphs, key=lambda graph: len(graph.node)).node
    inputs = {node.name: [each.lstrip("^").split(":")[0] for each in node.input] for node in nodes}
    before = {}
    for node in graphlib.TopologicalSorter(inputs).static_order():
        before[node] = {node}.union(*(before[each] for each in inputs[node]))
    reads = [node.name for node in nodes if node.op == "ReadVariableOp"]
    writes = [node.name for node in nodes if "Assign" in node.op or "Scatter" in node.op]
    assert any("recomputed" in read for read in reads)
    pairs = [(r, w) for r in reads for w in writes if inputs[r][0] == inputs[w][0]]
    assert pairs
    return [
        read for read, write in pairs if read not in before[write] and write not in before[read]
    ]


@pytest.mark.parametrize("shape", ["resnet", "transformer"])
@pytest.mark.parametrize("keras", ["keras", "tf_keras"])
def test_recomputing_never_sees_a_weight_that_has_been_updated(on_card, keras, shape):
    assert on_card(reads_that_race_with_an_update, keras, shape, count=0) == []


def after_accumulating(name, parts, as_dataset):
    import tensorflow as tf

    from tfmem import remedies

    keras = importlib.import_module(name)
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input([3]), keras.layers.Dense(2, "tanh")])
    model.compile(keras.optimizers.Adam(0.1), "mse", jit_compile=False)
    remedies.accumulate(model, parts)
    x, y = (np.random.default_rng(0).normal(size=(24, n)).astype("float32") for n in (3, 2))
    data = [tf.data.Dataset.from_tensor_slices((x, y)).batch(8)] if as_dataset else [x, y, 8]
    model.fit(*data, shuffle=False, verbose=0)
    return model.get_weights()[0]


@pytest.mark.parametrize(("keras", "as_dataset"), [("keras", True), ("tf_keras", False)])
def test_accumulating_in_fit_gives_the_whole_batchs_updates(on_card, keras, as_dataset):
    whole, parts = (on_card(after_accumulating, keras, n, as_dataset, count=0) for n in (1, 4))
    np.testing.assert_allclose(parts, whole, rtol=1e-4, atol=1e-5)


def keras_3_after_adafactor(lean):
    import keras

    from tfmem.remedies import LeanAdafactor

    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input([40]), keras.layers.Dense(30, "tanh")])
    model.compile((LeanAdafactor if lean else keras.optimizers.Adafactor)(0.05), "mse")
    model.fit(
        np.random.default_rng(0).normal(size=(12, 40)), np.ones((12, 30)), 4, 1, 0, shuffle=False
    )
    return model.get_weights()[0], sum(each.numpy().size for each in model.optimizer.variables)


def test_keras_3_takes_lean_adafactor_too(on_card):
    (lean, few), (full, many) = (on_card(keras_3_after_adafactor, on, count=0) for on in (1, 0))
    np.testing.assert_allclose(lean, full, rtol=1e-4, atol=1e-6)
    assert few < many / 8
