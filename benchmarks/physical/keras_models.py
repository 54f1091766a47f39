"""Usage: python keras_models.py NAME. Trains or runs one Keras model for three steps."""

import sys

import keras
import numpy as np
from keras import applications, layers

LABELS = keras.losses.SparseCategoricalCrossentropy(from_logits=True)


def fit(model, batch, loss=LABELS, optimizer="adam"):
    x = np.ones((3 * batch, *model.input_shape[1:]), model.inputs[0].dtype)
    y = np.zeros((3 * batch, *model.output_shape[1 : -1 if loss is LABELS else None]), "float32")
    model.compile(optimizer, loss)
    model.fit(x, y, batch, verbose=0)


def predict(model, batch):
    x = np.ones((3 * batch, *model.input_shape[1:]), model.inputs[0].dtype)
    model.predict(x, batch, verbose=0)


def stack(shape, *parts):
    return keras.Sequential([keras.Input(shape), *parts])


def unet(side=256):
    x = images = keras.Input([side, side, 3])
    skips = []
    for filters in (32, 64, 128, 256):
        for _ in range(2):
            x = layers.ReLU()(layers.BatchNormalization()(layers.Conv2D(filters, 3, 1, "same")(x)))
        skips.append(x)
        x = layers.MaxPooling2D()(x)
    for skip in reversed(skips):
        x = layers.Conv2DTranspose(skip.shape[-1], 2, 2)(x)
        x = layers.Conv2D(skip.shape[-1], 3, 1, "same", activation="relu")(
            layers.Concatenate()([x, skip])
        )
    return keras.Model(images, layers.Conv2D(2, 1)(x))


def transformer(length, width=768, blocks=4, words=16000, padded=False, groups=0, **attend):
    tokens = keras.Input([length], dtype="int32")
    x = layers.Embedding(words, width, mask_zero=padded)(tokens)
    for _ in range(blocks):
        heads, normal = width // 64, layers.LayerNormalization()(x)
        attention = (
            layers.GroupQueryAttention(64, heads, groups)
            if groups
            else layers.MultiHeadAttention(heads, 64)
        )
        x = layers.Add()([x, attention(normal, normal, **attend)])
        hidden = layers.Dense(4 * width, "gelu")(layers.LayerNormalization()(x))
        x = layers.Add()([x, layers.Dropout(0.1)(layers.Dense(width)(hidden))])
    return keras.Model(tokens, layers.Dense(words)(x))


def with_lora(model):
    for layer in model.layers:
        layer.trainable = isinstance(layer, layers.MultiHeadAttention)
        if layer.trainable:
            layer.key_dense.trainable = layer.output_dense.trainable = False
            layer.query_dense.enable_lora(4)
            layer.value_dense.enable_lora(4)
    return model


def plain_conv_net():
    parts = [
        part
        for filters in (32, 64, 128)
        for part in (layers.Conv2D(filters, 3, activation="relu"), layers.MaxPooling2D())
    ]
    return stack([180, 180, 3], *parts, layers.Flatten(), layers.Dense(128), layers.Dense(5))


def conv_3d():
    parts = [
        part
        for filters in (32, 64, 128)
        for part in (layers.Conv3D(filters, 3, 1, "same", activation="relu"), layers.MaxPooling3D())
    ]
    return stack([64, 128, 128, 1], *parts, layers.GlobalAveragePooling3D(), layers.Dense(2))


def conv_1d():
    parts = [layers.Conv1D(256, 7, 1, "causal", dilation_rate=2**n) for n in range(6)]
    return stack([4096, 16], *parts, layers.GlobalMaxPooling1D(), layers.Dense(10))


def decoder():
    parts = [layers.Conv2DTranspose(n, 4, 2, "same", activation="relu") for n in (256, 128, 64, 3)]
    return stack([128], layers.Dense(8 * 8 * 512), layers.Reshape([8, 8, 512]), *parts)


def recurrent(kind):
    parts = [layers.Bidirectional(kind(512, return_sequences=True)), kind(512), layers.Dense(10)]
    return stack([400, 128], *parts)


def table():
    ids = keras.Input([40], dtype="int32")
    return keras.Model(
        ids, layers.Dense(2)(layers.Flatten()(layers.Embedding(1_000_000, 128)(ids)))
    )


def dense():
    return stack([4096], *(layers.Dense(4096, "relu") for _ in range(6)), layers.Dense(10))


# A name that ends in a dtype runs in that mixed precision.
MODELS = {
    "dense": lambda: fit(dense(), 4096),
    "table": lambda: fit(table(), 1024),
    "plain_conv_net": lambda: fit(plain_conv_net(), 128),
    "resnet50": lambda: fit(applications.ResNet50(weights=None), 32),
    "resnet50_float16": lambda: fit(applications.ResNet50(weights=None), 64),
    "resnet50_predict": lambda: predict(applications.ResNet50(weights=None), 128),
    "mobilenet": lambda: fit(applications.MobileNetV2(weights=None), 32),
    "vgg16": lambda: fit(applications.VGG16(weights=None), 32, optimizer="sgd"),
    "unet": lambda: fit(unet(), 16),
    "unet_bfloat16": lambda: fit(unet(), 32),
    "unet_predict": lambda: predict(unet(512), 8),
    "conv_3d": lambda: fit(conv_3d(), 4),
    "conv_1d": lambda: fit(conv_1d(), 32),
    "decoder": lambda: fit(decoder(), 256, "mse"),
    "lstm": lambda: fit(recurrent(layers.LSTM), 64),
    "gru": lambda: fit(recurrent(layers.GRU), 64),
    "transformer": lambda: fit(transformer(512), 16),
    "transformer_predict": lambda: predict(transformer(1024, words=1000), 32),
    "transformer_lora": lambda: fit(with_lora(transformer(512, use_causal_mask=True)), 16),
    "transformer_bfloat16": lambda: fit(transformer(2048), 8),
    "causal_float16": lambda: fit(transformer(1024, use_causal_mask=True), 8),
    "padded_bfloat16": lambda: fit(transformer(1024, padded=True), 8),
    "grouped_bfloat16": lambda: fit(transformer(2048, groups=4), 8),
}

if __name__ == "__main__":
    if sys.argv[1].endswith("float16"):
        keras.mixed_precision.set_global_policy("mixed_" + sys.argv[1].rpartition("_")[2])
    MODELS[sys.argv[1]]()
