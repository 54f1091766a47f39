"""Made-up batches for each task, the same on every run."""

from typing import Any

import numpy as np

from tfmem.capture.workload import Workload

MASKED_PERCENT = 15
IGNORED_LABEL = -100
IMAGE_SIZE = 224


def make_batch(config: Any, inputs: dict[str, Any], workload: Workload) -> dict[str, Any]:
    """Inputs, and in training labels too, as NumPy arrays. No position is padding.

    `inputs` has one sample's shape and type by each name, or None for tokens and their mask.
    """
    random = np.random.default_rng(0)
    size, length = workload.batch_size, workload.seq_length
    if workload.mode == "generate" and not config.is_encoder_decoder:
        length = workload.prompt_length

    def tokens(length: int) -> Any:
        vocabulary = config.vocab_size
        lowest = min(5, vocabulary - 1)  # the first few ids are special, padding among them
        return random.integers(lowest, vocabulary, (size, length), dtype=np.int32)

    batch: dict[str, Any] = {}
    for name, spec in inputs.items():
        if name == "input_ids":
            batch[name] = tokens(length)
        elif spec is None:
            batch[name] = np.ones((size, length), np.int32)
        else:
            free = IMAGE_SIZE if name == "pixel_values" else length
            shape = [size, *(free if axis is None else axis for axis in spec[0])]
            batch[name] = np.broadcast_to(np.zeros((), spec[1]), shape)

    if workload.mode == "generate":  # only its shape is read
        return batch | {"generated": np.zeros((0, workload.target_length or workload.seq_length))}
    training = workload.mode == "train"
    if config.is_encoder_decoder:
        targets = tokens(workload.target_length or length)
        batch["labels" if training and workload.task == "seq2seq" else "decoder_input_ids"] = (
            targets
        )
    if not training:
        return batch
    if workload.task == "classification":
        batch["labels"] = np.zeros(size, np.int32)
    elif workload.task == "question_answering":
        batch["start_positions"] = batch["end_positions"] = np.zeros(size, np.int32)
    elif workload.task == "causal_lm":
        batch["labels"] = batch["input_ids"]
    elif workload.task == "masked_lm":
        masked = random.random((size, length)).argsort(axis=1) < masked_count(length)
        batch["labels"] = np.where(masked, batch["input_ids"], IGNORED_LABEL).astype(np.int32)
    return batch


def masked_count(length: Any) -> Any:
    """Positions masked in each row: 15%, rounded up, which is BERT's 20 in 128."""
    return (length * MASKED_PERCENT + 99) // 100
