"""Data and checkpoints through the other libraries that Keras supports."""

import importlib.util
from pathlib import Path

from common import BATCH, KERAS_3, X, Y, all_three, fitted, program, small

PAIRS = list(zip(X, Y, strict=True))


@program(*KERAS_3)
def grain_dataset(keras):
    import grain

    data = grain.MapDataset.source(PAIRS).shuffle(seed=0).batch(BATCH)
    return all_three(small(keras), data), fitted(small(keras), data.to_iter_dataset())


@program(*KERAS_3)
def orbax_checkpoint(keras):
    saves = keras.callbacks.OrbaxCheckpoint(str(Path("saved").absolute()), monitor="loss")
    return fitted(small(keras), X, Y, BATCH, callbacks=[saves])


if importlib.util.find_spec("torch"):

    @program(*KERAS_3)
    def torch_data_loader(keras):
        from torch.utils.data import DataLoader

        return all_three(small(keras), DataLoader(PAIRS, BATCH, shuffle=True))
