"""Usage: python -m benchmarks.shortening [--seed=0] [--count=20] [--timeout=900] FOLDER [N ...]

Scores `tfmem run` on generated scripts, and prints the table of docs/verdict.md. Run it from the
top of the repository, with the extra [jax], or with --torch and the extra [torch]. The folder keeps
each script, its run and the oracle's run, which is used again.
Numbers pick single scripts. It exits 1 if any answer is wrong, or any
script could not be judged. A low timeout makes loops jump where they would have run on.
A hundred scripts take about half an hour on two cores.
"""

import argparse
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.shortening.comparison import Comparison, OracleError, compare, is_near
from benchmarks.shortening.grammar import generate
from tfmem.units import format_size

_RESULTS = ("right", "wrong peak", "unknown", "false fits", "false does_not_fit", "no answer")


def _line(each: Comparison) -> str:
    script = each.script
    traits = "; ".join(f"{trait}: {name}" for trait, name in script.traits.items())
    needed = "out of memory" if each.needed is None else format_size(each.needed.bytes)
    sizes = f"shortened {format_size(each.peak and each.peak.bytes)} and whole {needed} (simulated)"
    if each.needed_on_cpu:
        sizes += f", {format_size(each.needed_on_cpu.bytes)} measured on the CPU"
    return f"{script.name} {each.result}, {sizes}, {each.seconds:.0f} s, {script.backend}; {traits}"


def _table(comparisons: list[Comparison]) -> str:
    rows = [("Scripts", "Count", *(name.capitalize() for name in _RESULTS))]
    rows.append(("---", *["--:"] * (len(_RESULTS) + 1)))
    fitting = [each for each in comparisons if each.truly_fits]
    for name, group in {
        "That fit": [each for each in fitting if not each.script.rests_on_values],
        "That fit, and branch on values": [each for each in fitting if each.script.rests_on_values],
        "That do not": [each for each in comparisons if not each.truly_fits],
    }.items():
        counts = Counter(each.result for each in group)
        rows.append((name, str(len(group)), *(str(counts[result]) for result in _RESULTS)))
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _peaks(comparisons: list[Comparison]) -> str:
    fits = [each for each in comparisons if each.verdict == "fits" and each.truly_fits]
    lines = []
    for name, pairs in {
        "as the allocator counts": [(e.peak.bytes, e.needed.bytes) for e in fits],
        "in bytes requested": [(e.peak.requested, e.needed.requested) for e in fits],
        "against the CPU": [(e.peak.bytes, e.needed_on_cpu.bytes) for e in fits if e.needed_on_cpu],
    }.items():
        if not (errors := [one / other - 1 for one, other in pairs]):
            continue
        near = f"{sum(is_near(*each) for each in pairs)} of {len(pairs)} are within 2%"
        lines.append(f"Peaks {name}: {near}, from {min(errors):+.1%} to {max(errors):+.1%}.")
    return "\n".join(lines)


def main() -> int:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=20)
    parser.add_argument("--timeout", type=float, default=900)
    parser.add_argument("--torch", action="store_true")
    parser.add_argument("folder", type=Path)
    parser.add_argument("numbers", type=int, nargs="*")
    given = parser.parse_intermixed_args()
    scripts = [
        generate(given.seed, number, given.torch) for number in given.numbers or range(given.count)
    ]
    comparisons = []
    with ThreadPoolExecutor(2) as pool:
        for future in [
            pool.submit(compare, each, given.folder.absolute(), given.timeout) for each in scripts
        ]:
            try:
                comparisons.append(future.result())
                print(_line(comparisons[-1]), file=sys.stderr, flush=True)
            except OracleError as error:
                print(error, file=sys.stderr, flush=True)
    print(_table(comparisons), _peaks(comparisons), sep="\n\n")
    return int(sum(each.result in ("right", "unknown") for each in comparisons) < len(scripts))


if __name__ == "__main__":
    sys.exit(main())
