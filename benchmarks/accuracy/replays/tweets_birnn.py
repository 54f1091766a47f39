"""A bidirectional cuDNN layer over an embedding, Keras 3: tweets_birnn.py LSTM|GRU."""

import os
import sys

os.environ["TF_CUDNN_USE_AUTOTUNE"] = "0"

import keras
import numpy as np
import tensorflow as tf
from keras import layers as L

kind = sys.argv[1]
tf.config.experimental.set_memory_growth(tf.config.list_physical_devices("GPU")[0], True)
rng = np.random.default_rng(0)


def tweets(n):
    return rng.integers(0, 4842, (n, 100), dtype="int32"), np.arange(n) % 3


def classifier():
    recurrent = L.Bidirectional(getattr(L, kind)(64))
    stack = [L.Embedding(10_000, 64), recurrent, L.Dense(64, "relu"), L.Dense(3, "softmax")]
    net = keras.Sequential(stack)
    net.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
    return net


classifier().fit(*tweets(32), 32, verbose=0)  # a warm-up, on a model that is thrown away
keras.backend.clear_session()
tf.config.experimental.reset_memory_stats("GPU:0")

model = classifier()
weights = {0: 1.39, 1: 1.5, 2: 0.62}
model.fit(*tweets(2301), 32, 2, validation_data=tweets(329), class_weight=weights, verbose=0)
print("READ fit", tf.config.experimental.get_memory_info("GPU:0")["peak"])
