"""The ways to spread a model over several cards, on JAX and on PyTorch.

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
        return D.TensorLayout(axes, self.device_mesh){more}
mesh = D.DeviceMesh({mesh}, ["batch", "model"], D.list_devices()[:{cards}])
D.set_distribution(Sharded(layout_map=D.LayoutMap(mesh)))"""
_BY_SIZE = 'axes[max(even, key=shape.__getitem__)] = "batch"'
_BY_HEAD = """pick = min if len(shape) == 3 else max  # attention, by its heads
            axes[pick(even, key=shape.__getitem__)] = "model\""""
# Left to itself XLA may cut these as their kernels are, which cuDNN's attention refuses.
_BY_SAMPLE = """
    def get_tensor_layout(self, path):
        if path.endswith(("/query/output", "/key/output", "/value/output")):
            return D.TensorLayout(["batch"], self.device_mesh)"""
_ON_TORCH = {
    "replicate": """\
from torch.nn.parallel import DistributedDataParallel
model = DistributedDataParallel(model.cuda())""",
    "fsdp": """\
from torch.distributed.fsdp import fully_shard
for block in model.modules():
    if type(block).__name__ in (model._no_split_modules or ()):
        fully_shard(block)
fully_shard(model)""",
}


def torch_setup_code(sharding: str) -> str:
    """It goes after a model of transformers' is built on the host, in a script for torchrun."""
    return _ON_TORCH[sharding]


def setup_code(sharding: str, cards: int) -> str:
    """It goes before the model is built."""
    if sharding == "replicate":
        return _REPLICATE
    if sharding == "fsdp":
        return _SHARD.format(cards=cards, choice=_BY_SIZE, mesh=(cards, 1), more=_BY_SAMPLE)
    return _SHARD.format(cards=cards, choice=_BY_HEAD, mesh=(1, cards), more="")
