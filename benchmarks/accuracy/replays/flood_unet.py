"""A U-Net on MobileNetV2, trained and then predicting: flood_unet.py xla|graph train|predict."""

import sys

import keras
import numpy as np
import tensorflow as tf
from keras import layers as L

tf.config.experimental.set_memory_growth(tf.config.list_physical_devices("GPU")[0], True)
keras.mixed_precision.set_global_policy("mixed_float16")
TINY = 1e-6


def unet():
    image = keras.Input((None, None, 3))
    encoder = keras.applications.MobileNetV2(input_tensor=image, include_top=False, weights=None)
    x = encoder.get_layer("block_16_project").output
    for filters, block in ((256, 13), (128, 6), (64, 3), (32, 1), (16, None)):
        x = L.UpSampling2D()(x)
        if block:
            x = L.Concatenate()([x, encoder.get_layer(f"block_{block}_expand_relu").output])
        for _ in range(2):
            x = L.Conv2D(filters, 3, padding="same", use_bias=False)(x)
            x = L.ReLU()(L.BatchNormalization()(x))
    net = keras.Model(image, L.Conv2D(1, 1, activation="sigmoid", dtype="float32")(x))
    for layer in net.layers:
        if isinstance(layer, L.BatchNormalization):
            layer.momentum = 0.99
    return net


def labelled(labels):
    """Where there is water, and where there is a label at all (-1 is none)."""
    known = tf.cast(tf.not_equal(labels, -1), "float32")
    return labels * known, known


def entropy_and_dice(labels, chance):
    water, known = labelled(labels)
    safe = tf.clip_by_value(chance, TINY, 1 - TINY)
    entropy = -(water * tf.math.log(safe) + (1 - water) * tf.math.log(1 - safe))
    entropy = tf.reduce_sum(entropy * known) / tf.maximum(tf.reduce_sum(known), 1.0)
    chance *= known
    shared, total = tf.reduce_sum(chance * water), tf.reduce_sum(chance) + tf.reduce_sum(water)
    return entropy + (1 - (2 * shared + TINY) / (total + TINY))


class Overlap(keras.metrics.Metric):
    def __init__(self):
        super().__init__(name="overlap")
        self.counts = [self.add_variable((), "zeros") for _ in range(3)]

    def update_state(self, labels, chance, sample_weight=None):
        water, known = labelled(labels)
        found = tf.cast(chance >= 0.5, "float32") * known
        cases = found * water, found * (1 - water), (1 - found) * water * known
        for count, pixels in zip(self.counts, cases, strict=True):
            count.assign_add(tf.reduce_sum(pixels))

    def result(self):
        hits, extra, missed = self.counts
        return tf.math.divide_no_nan(hits, hits + extra + missed)


def read(label, call, *batch):
    tf.config.experimental.reset_memory_stats("GPU:0")
    for _ in range(4):
        call(*batch)
    print("READ", label, tf.config.experimental.get_memory_info("GPU:0")["peak"])


model = unet()
assert model.count_params() == 5_419_473
xla = {"xla": True, "graph": False}[sys.argv[1]]
model.compile(keras.optimizers.Adam(), entropy_and_dice, metrics=[Overlap()], jit_compile=xla)
rng = np.random.default_rng(0)
masks = rng.integers(-1, 2, (8, 256, 256, 1)).astype("float32")
read("train", model.train_on_batch, rng.random((8, 256, 256, 3), "float32"), masks)
if sys.argv[2] == "predict":
    read("predict", model.predict_on_batch, rng.random((8, 512, 512, 3), "float32"))
