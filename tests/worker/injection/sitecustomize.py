import injector  # noqa: F401
