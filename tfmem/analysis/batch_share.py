"""How much of a peak depends on the batch, and so whether a smaller batch could help."""

from tfmem.analysis import groups
from tfmem.capture.records import Capture, Tensor
from tfmem.units import MIB


def batch_of(capture: Capture) -> int | None:
    """The batch that the user chose, if it is known."""
    if capture.script:
        return capture.script.batch_size or capture.script.clues.training_batch
    return capture.workload.batch_size if capture.workload else None


def size_of_one(tensor: Tensor) -> int:
    return tensor.requested_bytes // tensor.count


def following_the_batch(capture: Capture) -> list[Tensor]:
    """The tensors at the peak but for the model's own, and for temporaries of a weight's size.

    What is unattributed is among them, so this errs towards a smaller batch being of help.
    """
    tensors, batch = groups.telling_device(capture).tensors, batch_of(capture)
    weights = {size_of_one(each) for each in tensors if each.category == "weights"}

    def is_fixed(tensor: Tensor) -> bool:
        like_a_weight = size_of_one(tensor) >= MIB and size_of_one(tensor) in weights
        is_copy = tensor.category == "temporaries" and batch not in (tensor.shape or ())[:1]
        return tensor.category in groups.FIXED or (like_a_weight and is_copy)

    return [each for each in tensors if not is_fixed(each)]


def batch_bytes(capture: Capture) -> int | None:
    """None where too much is unattributed to tell."""
    device = groups.telling_device(capture)
    if not device.tensors or device.peak["unattributed"] > device.peak_bytes / 4:
        return None
    return groups.total(following_the_batch(capture))


def smaller_batch_may_fit(capture: Capture) -> bool:
    """False if the batch is 1 already, or one sample would leave it over the pool."""
    batch, pool = batch_of(capture), groups.fullest_device(capture).limit_bytes
    if batch == 1:
        return False
    varying = groups.total(following_the_batch(capture))
    at_one = (
        groups.telling_device(capture).peak_bytes - varying + (varying // batch if batch else 0)
    )
    return not pool or at_one <= pool
