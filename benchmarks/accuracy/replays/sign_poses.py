"""Graph training and eager validation on poses: sign_poses.py gru|transformer|stgcn."""

import sys

import keras
import numpy as np
import tensorflow as tf
from keras import layers as L

FRAMES, JOINTS, SIGNS, WIDTH, HEADS = 64, 49, 100, 128, 4
rng = np.random.default_rng(0)


def gru():
    poses = keras.Input((FRAMES, JOINTS, 2))
    x = poses
    for layer in (
        L.Reshape((FRAMES, JOINTS * 2)),
        L.Dense(WIDTH),
        L.LayerNormalization(),
        L.Activation(tf.nn.gelu),
        L.Dropout(0.3),
        L.Bidirectional(L.GRU(WIDTH, return_sequences=True)),
        L.Dropout(0.3),
        L.Bidirectional(L.GRU(WIDTH, return_sequences=True)),
        L.GlobalAveragePooling1D(),
        L.Dropout(0.3),
        L.Dense(SIGNS),
    ):
        x = layer(x)
    return keras.Model(poses, x)


class Attention(L.Layer):
    def __init__(self):
        super().__init__()
        self.split, self.join, self.drop = L.Dense(3 * WIDTH), L.Dense(WIDTH), L.Dropout(0.2)

    def call(self, x, training=False):
        lead, depth = (tf.shape(x)[0], tf.shape(x)[1]), WIDTH // HEADS
        packed = tf.reshape(self.split(x), (*lead, 3, HEADS, depth))
        query, key, value = (tf.transpose(packed[:, :, i], (0, 2, 1, 3)) for i in range(3))
        scores = tf.matmul(query, key, transpose_b=True) / depth**0.5
        scores = self.drop(tf.nn.softmax(scores), training=training)
        mixed = tf.transpose(scores @ value, (0, 2, 1, 3))
        return self.join(tf.reshape(mixed, (*lead, WIDTH)))


class Encoder(L.Layer):
    def __init__(self):
        super().__init__()
        self.norms = [L.LayerNormalization() for _ in range(2)]
        self.attend, self.widen, self.narrow = Attention(), L.Dense(2 * WIDTH), L.Dense(WIDTH)
        self.drops = [L.Dropout(0.2) for _ in range(3)]

    def call(self, x, training=False):
        x += self.drops[0](self.attend(self.norms[0](x), training=training), training=training)
        y = self.drops[1](tf.nn.gelu(self.widen(self.norms[1](x))), training=training)
        y = self.narrow(y)
        y = self.drops[2](y, training=training)
        return x + y


class Transformer(keras.Model):
    def __init__(self):
        super().__init__()
        self.embed = L.Dense(WIDTH)
        self.first, self.last = L.LayerNormalization(), L.LayerNormalization()
        self.places = self.add_weight(shape=(1, FRAMES, WIDTH), initializer="truncated_normal")
        self.unused = self.add_weight(shape=(WIDTH,), initializer="zeros")  # gets no gradient
        self.stack = [Encoder() for _ in range(3)]
        self.drop, self.head = L.Dropout(0.2), L.Dense(SIGNS)

    def call(self, x, training=False):
        x = self.first(self.embed(tf.reshape(x, (tf.shape(x)[0], tf.shape(x)[1], -1))))
        x += self.places
        for encoder in self.stack:
            x = encoder(x, training=training)
        x = tf.reduce_mean(self.last(x), 1)
        return self.head(self.drop(x, training=training))


class Neighbours(L.Layer):
    """Mixes joints along two weighted adjacency matrices."""

    def __init__(self, filters):
        super().__init__()
        self.filters = filters
        self.edges = tf.constant(rng.random((2, JOINTS, JOINTS), "float32"))
        self.strength = self.add_weight(shape=(2, JOINTS, JOINTS), initializer="ones")
        self.project = L.Dense(2 * filters)

    def call(self, x):
        shape = (tf.shape(x)[0], tf.shape(x)[1], JOINTS, 2, self.filters)
        both = tf.reshape(self.project(x), shape)
        return tf.einsum("ntasf,sab->ntbf", both, self.edges * self.strength)


class SpaceTime(L.Layer):
    def __init__(self, filters, stride, projected):
        super().__init__()
        self.space = Neighbours(filters)
        self.time = L.Conv2D(filters, (9, 1), (stride, 1), "same")
        self.norms = [L.BatchNormalization(momentum=0.9) for _ in range(2 + projected)]
        self.drop = L.Dropout(0.2)
        self.shortcut = L.Conv2D(filters, 1, (stride, 1)) if projected else None

    def call(self, x, training=False):
        y = tf.nn.relu(self.norms[0](self.space(x), training=training))
        y = self.drop(self.norms[1](self.time(y), training=training), training=training)
        if self.shortcut is not None:
            x = self.norms[2](self.shortcut(x), training=training)
        return tf.nn.relu(y + x)


class GraphNet(keras.Model):
    def __init__(self):
        super().__init__()
        self.norm = L.BatchNormalization(momentum=0.9)
        plan = ((64, 1, True), (64, 1, False), (128, 2, True), (128, 1, False))
        self.stack = [SpaceTime(*block) for block in plan]
        self.drop, self.head = L.Dropout(0.2), L.Dense(SIGNS)

    def call(self, x, training=False):
        lead = tf.shape(x)[0], tf.shape(x)[1]
        x = self.norm(tf.reshape(x, (*lead, JOINTS * 2)), training=training)
        x = tf.reshape(x, (*lead, JOINTS, 2))
        for block in self.stack:
            x = block(x, training=training)
        return self.head(self.drop(tf.reduce_mean(x, (1, 2)), training=training))


build, parameters = {
    "gru": (gru, 533_220),
    "transformer": (Transformer, 431_844),
    "stgcn": (GraphNet, 472_244),
}[sys.argv[1]]
model = build()
model(tf.zeros((1, FRAMES, JOINTS, 2)), training=False)
assert model.count_params() == parameters
rate = keras.optimizers.schedules.CosineDecay(0.0, 1000, warmup_target=1e-3, warmup_steps=60)
optimizer = keras.optimizers.AdamW(rate, weight_decay=0.01)
entropy = keras.losses.CategoricalCrossentropy(from_logits=True, label_smoothing=0.1)


@tf.function
def step(x, y):
    with tf.GradientTape() as tape:
        loss = entropy(tf.one_hot(y, SIGNS), model(x, training=True))
    weights = model.trainable_variables
    pairs = zip(tape.gradient(loss, weights), weights, strict=True)
    gradients, used = zip(*(pair for pair in pairs if pair[0] is not None), strict=True)
    optimizer.apply(tf.clip_by_global_norm(list(gradients), 1.0)[0], list(used))
    return loss


def clips(n):
    return rng.random((n, FRAMES, JOINTS, 2), "float32")


def validate():
    for _ in range(3):  # 384 clips
        tf.nn.softmax(model(clips(128), training=False)).numpy()


tf.config.experimental.reset_memory_stats("GPU:0")
for _ in range(2):
    for _ in range(3):
        float(step(tf.constant(clips(64)), tf.constant(np.arange(64))))
    validate()
model.set_weights(model.get_weights())
validate()
print("READ run", tf.config.experimental.get_memory_info("GPU:0")["peak"])
