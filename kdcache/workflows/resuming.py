"""What `train` and `distill` do before they plan: take up an unfinished run's settings."""

from pathlib import Path
from typing import Any

from kdcache.config import FitOptions
from kdcache.errors import as_path
from kdcache.models.runs import RunInfo
from kdcache.specs import Location
from kdcache.training.run_folder import check_free, unfinished_run


def take_up[Options: FitOptions](
    out: Location, options: Options
) -> tuple[Path, Options, RunInfo | None]:
    """Each option that is left out keeps the value that it has in an unfinished run in `out`."""
    path = Path(as_path(out, "out"))
    check_free(path, options.overwrite)
    if options.overwrite or (found := unfinished_run(path)) is None:
        return path, options, None
    stored, info = found
    resumed = options.over(stored.as_options)
    # Only what the user set at some time counts as given, so the same command stays the same.
    given = options.model_fields_set | (stored.given.keys() & type(options).model_fields.keys())
    construct: Any = type(options).model_construct
    return path, construct(given, **dict(resumed)), info
