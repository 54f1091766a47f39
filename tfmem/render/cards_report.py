"""What each of several cards holds at its peak. Equal cards are shown once."""

from collections.abc import Iterator

from tfmem.analysis import groups
from tfmem.capture.records import Capture, Device
from tfmem.render.blocks import Block
from tfmem.render.wording import provenance
from tfmem.units import MIB, format_mib

_PARTS = ("weights", "optimizer", "gradients", "activations")


def name_of_cards(capture: Capture, cards: list[Device]) -> str:
    if cards[1:]:
        return f"{'all' if len(cards) == len(capture.devices) else 'each of'} {len(cards)}"
    return cards[0].name if capture.is_foreign else cards[0].label


def each_card(capture: Capture) -> Iterator[Block]:
    rows = [["cards", *_PARTS, "collectives", "peak"]]
    for cards in groups.equal_cards(capture):
        parts, peak = cards[0].peak, cards[0].peak_bytes
        sizes = [*(size for name, size in parts.items() if name in _PARTS)]
        sizes.append(groups.collective_bytes(cards[0]))
        cells = (f"{size / MIB:,.0f}" for size in (*sizes, peak))
        rows.append([name_of_cards(capture, cards), *cells])
    yield Block("heading", "What each card holds at its peak, in MiB", tag=provenance(capture))
    yield Block("table", rows=rows)
    note = (
        "A peak has temporaries and inputs too. The rest of this report is of "
        f"{groups.telling_device(capture).label}, the fullest."
    )
    if shown := groups.total_if_known([e.process_bytes for e in groups.telling_devices(capture)]):
        note += f" Over all the cards, nvidia-smi shows {format_mib(shown)}."
    yield Block("note", note)
