"""Fits while its base is frozen, and needs far more once that is trained too."""

import keras
import numpy as np

base = keras.Sequential([keras.layers.Dense(2048, "relu") for _ in range(8)])
model = keras.Sequential([keras.Input([1024, 8]), base, keras.layers.Dense(1)])
data = np.zeros((6400, 1024, 8), "float16"), np.zeros((6400, 1024))
base.trainable = False
model.compile("sgd", "mse")
model.fit(*data, 64, 50, verbose=0)
base.trainable = True
model.compile("sgd", "mse")
model.fit(*data, 64, 50, verbose=0)  # the second
