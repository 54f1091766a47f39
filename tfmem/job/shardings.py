"""The ways to spread a Keras model over several cards on JAX.

The code that a plan prints is the code that the worker runs, so it gives the same figures.
"""

_REPLICATE = "import keras\nkeras.distribution.set_distribution(keras.distribution.DataParallel())"
_SHARD = """\
from keras import distribution as D
class Sharded(D.ModelParallel):
    def get_variable_layout(self, variable):
        shape, axes = variable.shape, [None] * len(variable.shape)
        even = [n for n, size in enumerate(shape) if size % {cards} == 0]
        if len(shape) > 1 and even:
            {choice}
        return D.TensorLayout(axes, self.device_mesh)
mesh = D.DeviceMesh({mesh}, ["batch", "model"], D.list_devices()[:{cards}])
D.set_distribution(Sharded(layout_map=D.LayoutMap(mesh)))"""
_BY_SIZE = 'axes[max(even, key=shape.__getitem__)] = "batch"'
_BY_HEAD = """pick = min if len(shape) == 3 else max  # attention, by its heads
            axes[pick(even, key=shape.__getitem__)] = "model\""""


def setup_code(sharding: str, cards: int) -> str:
    """It goes before the model is built."""
    if sharding == "replicate":
        return _REPLICATE
    choice, mesh = (_BY_SIZE, (cards, 1)) if sharding == "fsdp" else (_BY_HEAD, (1, cards))
    return _SHARD.format(cards=cards, choice=choice, mesh=mesh)
