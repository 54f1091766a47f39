"""Where values that the simulated card never computed have been used."""

_MOST_KEPT = 200

steering: dict[str, None] = {}  # one has decided a shape or a branch
reads: dict[str, None] = {}  # Python has taken one, and what it does with it cannot be followed


def note(where: str, record: dict[str, None] = steering) -> None:
    if len(record) < _MOST_KEPT:
        record[where] = None
