"""What to do about each cause in PyTorch, fairseq, Marian and JAX, the likeliest first."""

from tfmem.logs.causes import Cause

STATUS = "See who holds the card: `tfmem status`"
TAKEN = [
    STATUS,
    "Stop that process (often an idle notebook), or choose a free card with CUDA_VISIBLE_DEVICES.",
]
MORE_RAM = "Ask for more RAM: --mem under Slurm, the memory limit of a container."
_WHICH_AXIS = (
    "Find which axis of the tensor is too long. If it is a whole data set, feed it in batches; if "
    "it is unexpected, look for an accidental broadcast."
)
_TORCH_SMALLER = (
    "Lower the batch size and accumulate gradients; then try torch.autocast and "
    "torch.utils.checkpoint."
)
_PYTORCH: dict[Cause, list[str]] = {
    "pool_full": [
        _TORCH_SMALLER,
        "Evaluate under torch.no_grad(), and log loss.item(), not the tensor.",
        STATUS,
    ],
    "tensor_too_large": [_WHICH_AXIS],
    "fragmentation": ["Set `PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True`", _TORCH_SMALLER],
    "card_taken": [*TAKEN, "If this program imports TensorFlow or JAX too, that took the card."],
    "no_room_for_libraries": [STATUS, _TORCH_SMALLER],
    "host_memory": [
        "Lower the DataLoader's num_workers and prefetch_factor, or turn pin_memory off.",
        MORE_RAM,
    ],
    "out_of_memory": [
        "What would settle it: the whole message, or torch.cuda.memory_summary() at the failure.",
        STATUS,
        _TORCH_SMALLER,
    ],
}
_FAIRSEQ_SMALLER = [
    "Lower --max-tokens and raise --update-freq by the same factor, which keeps the batch.",
    "Try --fp16, and drop very long samples with --max-source-positions and "
    "--skip-invalid-size-inputs-valid-test.",
    STATUS,
]
_MARIAN_SMALLER = [
    "Lower --workspace, and let --mini-batch-fit size the batches to it.",
    "If it failed in validation, lower --valid-mini-batch and --valid-max-length.",
    STATUS,
]
_JAX_SHARE = "JAX takes 75% of the card at start-up."
JAX_SMALLER = [
    "Lower the batch size; then try jax.checkpoint, and donate_argnums for the parameters.",
    f"{_JAX_SHARE} To give it more, set `XLA_CLIENT_MEM_FRACTION=.95`",
    STATUS,
]
_JAX_LESS = [STATUS, f"{_JAX_SHARE} To stop that, set `XLA_PYTHON_CLIENT_PREALLOCATE=false`"]
_TOO_MUCH: tuple[Cause, ...] = ("pool_full", "out_of_memory", "fragmentation")

BY_FRAMEWORK: dict[str, dict[Cause, list[str]]] = {
    "pytorch": _PYTORCH,
    "fairseq": _PYTORCH | dict.fromkeys(_TOO_MUCH, _FAIRSEQ_SMALLER),
    "marian": dict.fromkeys(_TOO_MUCH, _MARIAN_SMALLER) | {"card_taken": TAKEN},
    "jax": dict.fromkeys(_TOO_MUCH, JAX_SMALLER)
    | {
        "card_taken": _JAX_LESS,
        "no_room_for_libraries": _JAX_LESS,
        "tensor_too_large": [_WHICH_AXIS, "jax.lax.map can work in pieces."],
        "host_memory": [MORE_RAM],
    },
}
