"""The accuracy page. Every sentence that states a result is worked out from the figures."""

import re
import statistics
from pathlib import Path
from typing import Any

import jinja2

from benchmarks.accuracy import arithmetic, scripts
from tfmem.job.environments import installed
from tfmem.text import join_words

# Each with how its headings start.
SECTIONS = {
    "outside": "Readings that tfmem was not built on",
    "peaks": "Peaks on physical GPUs",
    "published": "Real GPUs that ran",
    "arithmetic": "Real arithmetic",
    "scripts": "Scripts",
    "orders": "Op order",
}
# Each is shown only if its op is among those that account for a large error.
_OP_NOTES = {
    "Softmax": "The card's `Softmax` needs two more buffers the size of its input; the CPU's none.",
    "SGD/mul": "On the CPU, `SGD/mul` is an update that the card's compiled one fuses.",
    "b/ReadVariableOp": "On the CPU, `b/ReadVariableOp` is a copy of the tied embedding table.",
}


def write_page(figures: dict[str, dict[str, Any]], old: str) -> str:
    """Writes each section that has figures. The others are kept from the old page."""
    kept = re.split(r"(?m)^(?=## )", old)
    parts = [_render("opening", {})]
    for name, heading in SECTIONS.items():
        parts += (
            [_render(name, figures[name])]
            if name in figures
            else [each for each in kept if each.startswith(f"## {heading}")]
        )
    return "\n\n".join(part.strip() for part in parts) + "\n"


def _render(section: str, figures: dict[str, Any]) -> str:
    loader = jinja2.FileSystemLoader(Path(__file__).with_name("sections"))
    environment = jinja2.Environment(
        loader=loader, trim_blocks=True, undefined=jinja2.StrictUndefined
    )
    environment.filters |= {
        "median": statistics.median,
        "whole": "{:,.0f}".format,
        "share": "{:.1%}".format,
        "signed": "{:+.1%}".format,
        "words": join_words,
        "error": lambda ratio: ratio - 1,
        "worst": lambda errors: max(errors, key=abs),
        "power_of_two": lambda most: 1 << most.bit_length() >> 1,
    }
    environment.tests |= {"beyond": lambda value, bound: abs(value) > bound, "ending": str.endswith}
    return environment.get_template(f"{section}.md.jinja").render(
        **figures,
        installed=installed,
        op_notes=_OP_NOTES,
        worth_tracing=arithmetic.WORTH_TRACING,
        threads=scripts.THREADS,
    )
