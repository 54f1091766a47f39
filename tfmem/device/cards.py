"""The catalogue of cards that can be simulated."""

import os
import re
from dataclasses import dataclass

from tfmem.errors import UsageError, suggest
from tfmem.units import MIB, parse_size

DEFAULT_CARD = "v100-32gb"

# What a process holds beside its pool cannot be simulated. Public reports run from about 170
# to 1,360 MiB, by card, driver and the libraries loaded; docs/simulated-card.md has sources.
ASSUMED_CONTEXT_BYTES = 309 * MIB
CONTEXT_RANGE_BYTES = (170 * MIB, 1360 * MIB)
# TensorFlow sizes its greedy pool before it loads its libraries, for which it keeps a reserve. In
# real cards' logs, that pool is smaller than the simulated one by up to this share of the card.
# Some desktop cards' are smaller still, which this does not cover.
GREEDY_SHORTFALL = 0.03
CONTEXT_VARIABLE = "TFMEM_CONTEXT_SIZE"
JAX_SHARE = 0.75  # of a card, which JAX's pool takes unless it is told otherwise

_SMALLEST_CARD_BYTES = 640 * MIB  # the context, TensorFlow's least reserve, and a little pool


@dataclass(frozen=True)
class Card:
    name: str
    total_bytes: int  # what CUDA can allocate: a little less than the size on the box
    capability: tuple[int, int]
    multiprocessors: int = 80  # by which cuDNN ranks its engines
    gigabytes: int | None = None  # on its box

    @property
    def reserve_bytes(self) -> int:
        """What TensorFlow leaves free beside a greedy pool. It guides guesses, never figures."""
        return {6: 500, 7: 1050, 8: 1536}.get(self.capability[0], 1800) * MIB


CATALOGUE = {
    name: Card(name, mib * MIB, capability, multiprocessors, gigabytes)
    for name, gigabytes, mib, capability, multiprocessors in [
        ("gtx-1650", 4, 3901, (7, 5), 14),
        ("rtx-3050-laptop", 4, 3901, (8, 6), 16),
        ("rtx-4050-laptop", 6, 5772, (8, 9), 20),
        ("rtx-3060-laptop", 6, 5939, (8, 6), 30),
        ("rtx-4070-laptop", 8, 7805, (8, 9), 36),
        ("rtx-4060-laptop", 8, 7806, (8, 9), 24),
        ("rtx-4060", 8, 7813, (8, 9), 24),
        ("rtx-3060ti", 8, 7833, (8, 6), 38),
        ("rtx-3070", 8, 7966, (8, 6), 46),
        ("rtx-3080", 10, 10014, (8, 6), 68),
        ("rtx-2080ti", 11, 11019, (7, 5), 68),
        ("gtx-1080ti", 11, 11178, (6, 1), 28),
        ("rtx-5070", 12, 11774, (12, 0), 48),
        ("rtx-4080-laptop", 12, 11876, (8, 9), 58),
        ("rtx-4070", 12, 11903, (8, 9), 46),
        ("rtx-3080ti", 12, 11910, (8, 6), 80),
        ("rtx-3060", 12, 12044, (8, 6), 28),
        ("titan-x", 12, 12196, (6, 1), 28),  # the Pascal one: TensorFlow has left Maxwell behind
        ("t4", 16, 14913, (7, 5), 40),
        ("rtx-5080", 16, 15840, (12, 0), 84),
        ("rtx-4060ti-16gb", 16, 15944, (8, 9), 34),
        ("rtx-4090-laptop", 16, 15944, (8, 9), 76),
        ("rtx-4080", 16, 15945, (8, 9), 76),
        ("rtx-a4000", 16, 15967, (8, 6), 48),
        ("v100-16gb", 16, 16160, (7, 0), 80),
        ("p100-16gb", 16, 16280, (6, 0), 56),
        ("a10", 24, 22515, (8, 6), 72),
        ("l4", 24, 22563, (8, 9), 58),
        ("a10g", 24, 22587, (8, 6), 80),
        ("p40", 24, 22919, (6, 1), 30),
        ("a30", 24, 24095, (8, 0), 56),
        ("rtx-a5000", 24, 24112, (8, 6), 64),
        ("rtx-4090", 24, 24217, (8, 9), 128),
        ("titan-rtx", 24, 24220, (7, 5), 72),
        ("rtx-3090", 24, 24260, (8, 6), 82),
        ("rtx-5090", 32, 32108, (12, 0), 170),
        ("v100-32gb", 32, 32501, (7, 0), 80),
        ("a100-40gb", 40, 40339, (8, 0), 108),
        ("l40", 48, 45382, (8, 9), 142),
        ("a40", 48, 45416, (8, 6), 84),
        ("l40s", 48, 45458, (8, 9), 142),
        ("rtx-a6000", 48, 48569, (8, 6), 84),
        ("h100-80gb", 80, 81008, (9, 0), 132),
        ("a100-80gb", 80, 81051, (8, 0), 108),
        ("rtx-pro-6000", 96, 97250, (12, 0), 188),
        ("h200", 141, 143156, (9, 0), 132),
        ("b200", 180, 182642, (10, 0), 148),
    ]
}


def known_context_bytes(size: str | float | None) -> int | None:
    """The size of the context, if the caller or the environment gives one."""
    if size is not None:
        return parse_size(size, "context_size")
    size = os.environ.get(CONTEXT_VARIABLE)
    return parse_size(size, CONTEXT_VARIABLE) if size else None


def _letters(name: str) -> str:
    return re.sub(
        r"[\s_-]|nvidia|geforce|tesla|rtx|gtx|gpu|blackwell|server|edition", "", name.lower()
    )


def name_of_card(product: str, size: int, capability: tuple[int, ...]) -> str | None:
    """What `find_card` would take for a physical card, or None if it is too small to simulate."""
    for card in sorted(CATALOGUE.values(), key=lambda each: -len(each.name)):
        is_alike = card.capability == capability and abs(card.total_bytes - size) < 16 * MIB
        if is_alike and _letters(re.sub(r"-\d+gb$", "", card.name)) in _letters(product):
            return card.name
    major, minor = capability
    return f"{size // MIB}MiB@{major}.{minor}" if size >= _SMALLEST_CARD_BYTES else None


def sold_as(name: str) -> list[Card]:
    """The real cards, smallest first, whose box gives the size that a card was named by."""
    size = re.fullmatch(r"(\d+)(?:\.0*)?gi?b?(?:@(\d+)\.(\d))?", name, re.IGNORECASE)
    cards = [card for card in CATALOGUE.values() if size and card.gigabytes == int(size[1])]
    capability = size and size[2] and (int(size[2]), int(size[3]))
    return [card for card in cards if card.capability == capability] or cards


def dtype_advice(error: object) -> str | None:
    """What to tell someone whose card has refused a product in 16 bits, if that is the error."""
    found = re.search(r"Unsupported algorithm on the current device\S* ALG_DOT_(B?F16)", str(error))
    if found and found[1] == "F16":
        return (
            "cannot do JAX's attention in float16, which came with compute capability 7.0. Use "
            "float32, or a newer card, such as a t4."
        )
    return found and (
        "has no bfloat16, which came with compute capability 8.0. Use float16 or mixed_float16, "
        "or a newer card, such as an l4."
    )


def find_card(name: str) -> Card:
    """A card of the catalogue, or a size with a compute capability ("900MiB@7.5") or with 8.0."""
    name = str(name).strip()
    for card in CATALOGUE.values():
        if _letters(card.name) == _letters(name):
            return card
    custom = re.fullmatch(r"([-+]?[\d.]+\s*[kmgt]i?b?)(?:@(\d\d?)\.(\d))?", name, re.IGNORECASE)
    if not custom:
        advice = suggest(name, CATALOGUE) or f" The catalogue has {', '.join(CATALOGUE)}."
        raise UsageError(f"Unknown card {name!r}.{advice} A size such as 22000MiB works too.")
    size, capability = parse_size(custom[1], "card"), (int(custom[2] or 8), int(custom[3] or 0))
    if capability < (6, 0):
        raise UsageError(
            f"TensorFlow needs a compute capability of 6.0 or more, and {name} has less."
        )
    if size < _SMALLEST_CARD_BYTES:
        raise UsageError(
            f"A card of {name} has no room for a pool beside the CUDA context. "
            "Use at least 640MiB, or a larger card with a memory limit."
        )
    return Card(name.replace(" ", ""), size, capability)
