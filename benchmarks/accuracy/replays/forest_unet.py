"""Graph inference of a U-Net with two state-space blocks: forest_unet.py BATCH."""

import sys

import keras
import numpy as np
import tensorflow as tf
from keras import layers as L

SIDE, SEASONS, BANDS = 128, 4, 10


def conv(filters, size=3, activation="relu"):
    return L.Conv2D(filters, size, padding="same", activation=activation)


def pair(filters, *after):
    return keras.Sequential([conv(filters), L.Dropout(0.2), conv(filters), L.Dropout(0.2), *after])


def stem(filters):
    return keras.Sequential([conv(filters), conv(2 * filters), conv(32, 1), L.Dropout(0.2)])


def blend(state, now):
    keep, fresh = now
    return keep * state + (1.0 - keep) * fresh


class StateSpace(L.Layer):
    """A gated recurrence: unrolled if only its last step is wanted, and otherwise scanned."""

    def __init__(self, width, states, last):
        super().__init__()
        self.width, self.states, self.last = width, states, last
        self.norm, self.widen = L.LayerNormalization(epsilon=1e-6), L.Dense(4 * width)
        self.local = L.SeparableConv1D(2 * width, 3, padding="same")
        self.pace, self.write, self.read, self.interval = (L.Dense(states) for _ in range(4))
        self.narrow, self.drop = L.Dense(width, use_bias=False), L.Dropout(0.2)

    def build(self, shape):
        self.decay = self.add_weight(shape=(self.states,), initializer="random_uniform")
        self.basis = self.add_weight(shape=(self.states, 2 * self.width))
        self.bypass = self.add_weight(shape=(2 * self.width,), initializer="ones")

    def wanted(self, x):
        return x[:, -1:, :] if self.last else x

    def call(self, x):
        signal, gate = tf.split(self.widen(self.norm(x)), 2, -1)
        signal = tf.nn.silu(self.local(signal))
        pace, write, shown = self.pace(signal), self.write(signal), self.wanted(signal)
        read = self.read(shown)
        keep = tf.exp(-tf.exp(self.decay) * tf.nn.softplus(self.interval(pace)))
        fresh = write * tf.tensordot(signal, tf.transpose(self.basis), [[2], [0]])
        state = tf.zeros((tf.shape(x)[0], self.states))
        if self.last:
            for t in range(SEASONS):
                state = blend(state, (keep[:, t, :], fresh[:, t, :]))
            state = state[:, None, :]
        else:
            by_time = tuple(tf.transpose(part, (1, 0, 2)) for part in (keep, fresh))
            state = tf.transpose(tf.scan(blend, by_time, state), (1, 0, 2))
        y = tf.tensordot(state * read, self.basis, [[2], [0]])
        y += shown * tf.reshape(self.bypass, (1, 1, -1))
        y = self.drop(self.narrow(y * tf.nn.silu(self.wanted(gate))))
        return x[:, -1, :] + y[:, 0, :] if self.last else x + y


class Cross(L.Layer):
    """Adds to each cell a weighted sum of itself and its four neighbours."""

    def build(self, shape):
        self.own = self.add_weight(shape=(512,), initializer="zeros")
        self.others = self.add_weight(shape=(4, 512), initializer="ones")

    def call(self, x):
        none, after, before = (0, 0), (0, 1), (1, 0)
        shifted = (
            tf.pad(x[:, 1:], (none, after, none, none)),
            tf.pad(x[:, :-1], (none, before, none, none)),
            tf.pad(x[:, :, 1:], (none, none, after, none)),
            tf.pad(x[:, :, :-1], (none, none, before, none)),
        )
        others = tf.reshape(self.others, (4, 1, 1, 1, 512))
        x += tf.reshape(self.own, (1, 1, 1, 512)) * x
        for i, neighbour in enumerate(shifted):
            x += others[i] * neighbour
        return x


class Fuse(L.Layer):
    """A sum of three maps, weighted by a function of their means."""

    def __init__(self):
        super().__init__()
        dense = L.Dense(64, "relu"), L.Dropout(0.1), L.Dense(32, "relu"), L.Dense(3, "softmax")
        self.weigh, self.mean = keras.Sequential(list(dense)), L.GlobalAveragePooling2D()
        self.first, self.second = conv(32, 1, "swish"), conv(32, 1)
        self.norm = L.LayerNormalization()

    def call(self, maps):
        shares = self.weigh(tf.concat([self.mean(one) for one in maps], -1))
        parts = [one * tf.reshape(shares[:, i], (-1, 1, 1, 1)) for i, one in enumerate(maps)]
        return self.norm(self.second(self.first(tf.add_n(parts))))


class Segmenter(keras.Model):
    def __init__(self):
        super().__init__()
        self.in_time, self.time_norm = StateSpace(BANDS, 8, last=True), L.LayerNormalization()
        self.optical, self.relief = stem(32), stem(16)
        self.weather = keras.Sequential(
            [L.Flatten(), L.Dense(64, "relu"), L.Dropout(0.2), L.Dense(32, "relu"), L.Dropout(0.2)]
        )
        self.fuse = Fuse()
        self.downs = [pair(filters, L.MaxPool2D()) for filters in (64, 128, 256)]
        self.middle, self.cross, self.drop = conv(512), Cross(), L.Dropout(0.2)
        self.in_space, self.space_norm = StateSpace(512, 16, last=False), L.LayerNormalization()
        self.ups = [L.Conv2DTranspose(filters, 2, 2, "same") for filters in (256, 128, 64)]
        self.merges = [pair(filters) for filters in (256, 128, 64)]
        self.head = [conv(32), L.Dropout(0.2), L.Conv2D(9, 1, activation="softmax")]

    def call(self, tile):
        pixels = tf.reshape(tf.transpose(tile["bands"], (0, 2, 3, 1, 4)), (-1, SEASONS, BANDS))
        pixels = tf.reshape(self.time_norm(self.in_time(pixels)), (-1, SIDE, SIDE, BANDS))
        maps = [self.optical(pixels), self.relief(tile["relief"])]
        weather = tf.reshape(self.weather(tile["weather"]), (-1, 1, 1, 32))
        levels = [self.fuse([*maps, tf.tile(weather, (1, SIDE, SIDE, 1))])]
        for down in self.downs:
            levels.append(down(levels[-1]))
        x = tf.reshape(self.middle(levels[3]), (-1, 16 * 16, 512))
        x = tf.reshape(self.space_norm(self.in_space(x)), (-1, 16, 16, 512))
        x = self.drop(self.cross(x))
        for up, merge, skip in zip(self.ups, self.merges, levels[2::-1], strict=True):
            x = merge(tf.concat([up(x), skip], -1))
        for layer in self.head:
            x = layer(x)
        return x


batch, rng = int(sys.argv[1]), np.random.default_rng(0)
shapes = {"bands": (SEASONS, SIDE, SIDE, BANDS), "relief": (SIDE, SIDE, 3), "weather": (4, 14)}
tf.config.set_soft_device_placement(False)
tf.config.experimental.set_memory_growth(tf.config.list_physical_devices("GPU")[0], True)
with tf.device("GPU:0"):
    tf.matmul(tf.ones((2, 2)), tf.ones((2, 2))).numpy()
    tile = {name: tf.constant(rng.random((batch, *shapes[name]), "float32")) for name in shapes}
    labels = tf.one_hot(np.zeros((batch, SIDE, SIDE), "int32"), 9)  # held, though not used
    model = Segmenter()
    model(tile, training=False).numpy()
    assert model.count_params() == 7_732_800
    model.set_weights(model.get_weights())  # in place of a checkpoint
    model(tile, training=False).numpy()

    @tf.function
    def infer():
        return tf.reduce_sum(model(tile, training=False))

    for _ in range(3):
        infer().numpy()
    print("READ held", tf.config.experimental.get_memory_info("GPU:0")["current"])
    tf.config.experimental.reset_memory_stats("GPU:0")
    for _ in range(3):
        infer().numpy()
    print("READ infer", tf.config.experimental.get_memory_info("GPU:0")["peak"])
