"""Version numbers, in a module of their own so that any other can read them."""

__version__ = "0.2.0"
JSON_FORMAT = 1  # of what the commands print with --json
