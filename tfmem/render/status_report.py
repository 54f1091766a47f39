"""The sentences and tables of `status`."""

from collections.abc import Iterator, Sequence

from tfmem.device.nvml import NO_DRIVER
from tfmem.device.survey import CardStatus, Setting
from tfmem.render.blocks import Block
from tfmem.units import MIB, format_mib

_WORTH_A_MENTION = 1024 * MIB  # more than the driver keeps for itself


def status_blocks(
    cards: Sequence[CardStatus], settings: Sequence[Setting], source: str, why_none: str
) -> Iterator[Block]:
    if not cards:
        opening = "There is no GPU here" if why_none == NO_DRIVER else "No GPU can be used"
        yield Block("answer", f"{opening}: {why_none}.")
        yield Block("text", "To see a shared card simulated, add --card=t4 --held_by_others=14GiB.")
    for card in cards:
        sizes = map(format_mib, (card.free_bytes, card.total_bytes, card.used_bytes))
        text = "Card {}, {}: {} free of {}, and {} used".format(card.index, card.name, *sizes)
        if card.reserved_bytes:
            text += f", with {format_mib(card.reserved_bytes)} reserved by the driver"
        if card.total_bytes is None:
            text = f"Card {card.index}, {card.name}: its memory is unknown"
        yield Block("answer", f"{text} ({source}). {card.note or ''}".strip())
        yield from _holders(card)
    yield Block("heading", "Variables that change the use of GPU memory")
    for setting in settings:
        yield Block("item", f"{setting.name}={setting.value}: {setting.effect}.")
    if not settings:
        yield Block(
            "text",
            "None is set here, so TensorFlow will take nearly all that is free, and JAX 75% of "
            "the card.",
        )


def _holders(card: CardStatus) -> Iterator[Block]:
    holders = card.processes or []
    if holders:
        rows = [
            [each.name or "unknown", str(each.pid), format_mib(each.used_bytes)] for each in holders
        ]
        yield Block("table", rows=[["process", "id", "holds"], *rows])
    for each in holders:
        if each.looks_like_jax:
            yield Block(
                "item",
                f"A guess: process {each.pid} is JAX's pool, as it holds 75% of the card and a "
                "context. If so it may need far less; start it with "
                "XLA_PYTHON_CLIENT_PREALLOCATE=false.",
            )
        if each.looks_greedy:
            yield Block(
                "item",
                f"A guess: process {each.pid} is a greedy TensorFlow pool, as it holds all but "
                "about what TensorFlow leaves free. If so it may need far less; start it with "
                "TF_FORCE_GPU_ALLOW_GROWTH=true.",
            )
    unlisted = (card.used_bytes or 0) - sum(each.used_bytes or 0 for each in holders)
    if unlisted > _WORTH_A_MENTION:
        yield Block(
            "item",
            f"{format_mib(unlisted)} is held by processes that NVML does not show, as happens in "
            "a container and under WSL. Look from the host.",
        )
