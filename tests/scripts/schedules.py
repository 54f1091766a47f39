"""A helper of late_work.py's, in a file of its own."""


def is_due(run):
    return run.seen == 600_000
