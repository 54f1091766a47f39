"""tfmem.assert_fits: a gate for a test suite."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tfmem.api.diagnose import profile
from tfmem.api.results import Report
from tfmem.api.run import NothingRanError, profile_script
from tfmem.errors import UsageError
from tfmem.units import format_mib, parse_size


def assert_fits(
    model_or_script: str | os.PathLike[str],
    args: Sequence[object] = (),
    below: str | float | None = None,
    **flags: Any,
) -> Report:
    """Fails a test unless a script or a model is known to fit.

    Args:
        model_or_script: A .py or .ipynb file, or anything that `profile` takes as a model.
        args: The script's own arguments.
        below: A size that the peak has to stay under, such as "3GiB". A bare number is in MiB.
        **flags: Those of `profile_script` or of `profile`, such as `card="t4"`.

    Raises:
        AssertionError: The verdict is not "fits", or the peak is too high. It holds the report.
        TfmemError: An argument is wrong, or the measurement could not be made.
    """
    __tracebackhide__ = True  # from pytest, which then shows the user's own line
    limit = None if below is None else parse_size(below, "below")
    if not isinstance(model_or_script, str | os.PathLike):
        raise UsageError("Name a script or a model. For one of your own, write file.py:function.")
    if Path(model_or_script).suffix.lower() in (".py", ".ipynb"):
        try:
            report = profile_script(model_or_script, args, **flags)
        except NothingRanError as error:
            raise AssertionError(str(error)) from None
    elif args:
        raise UsageError(f"args are for a script, and {model_or_script} is not a .py or .ipynb.")
    else:
        report = profile(model_or_script, **flags)
    if not report.fits:
        raise AssertionError(str(report))
    peak = max(each["peak_bytes"] for run in report.to_dict()["runs"] for each in run["devices"])
    if limit and peak >= limit:
        over = f"The peak of {format_mib(peak)} is not below {format_mib(limit)}."
        raise AssertionError(f"{over}\n\n{report}")
    return report
