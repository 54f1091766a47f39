"""The transformer, trained for long. Usage: long_training.py fit|loop STEPS EPOCHS"""

import sys

import keras
import tensorflow as tf
from keras import layers

way, steps, epochs = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
tokens = keras.Input([256], dtype="int32")
x = layers.Embedding(30_000, 768)(tokens)
for _ in range(12):
    attended = layers.MultiHeadAttention(12, 64, dropout=0.1)(x, x)
    x = layers.LayerNormalization()(x + attended)
    x = layers.LayerNormalization()(x + layers.Dense(768)(layers.Dense(3072, "gelu")(x)))
model = keras.Model(tokens, layers.Dense(2, "softmax")(layers.GlobalAveragePooling1D()(x)))
model.compile("adam", "sparse_categorical_crossentropy", jit_compile=True)
sample = tf.ones([256], "int32"), tf.zeros([])
data = tf.data.Dataset.from_tensors(sample).repeat(16 * steps).batch(16)


@tf.function(jit_compile=True)
def train(ids, labels):
    with tf.GradientTape() as tape:
        loss = model.compute_loss(ids, labels, model(ids, training=True))
    weights = model.trainable_variables
    model.optimizer.apply(tape.gradient(loss, weights), weights)
    return loss


if way == "fit":
    log = keras.callbacks.LambdaCallback(on_epoch_end=lambda epoch, logs: print(epoch, logs))
    model.fit(data, epochs=epochs, verbose=0, callbacks=[log])
else:
    model.optimizer.build(model.trainable_variables)
    for epoch in range(epochs):
        for step, batch in enumerate(data):
            loss = train(*batch)
            if step % 100 == 0:
                print(epoch, step, float(loss))
