"""Reading rows of `results` for an analysis or a page."""

from collections.abc import Sequence

import pandas as pd
import sqlalchemy as sa

from benchfleet.results.filters import Filter
from benchfleet.stats.trials import COLUMNS
from benchfleet.store.warehouse.connection import Warehouse
from benchfleet.store.warehouse.schema import as_judged, trials

# As Python objects, a million rows would take several gigabytes.
_ROWS_AT_ONCE = 4_000
_DTYPES = {str: "str", int: "float64", float: "float64", bool: "boolean"}


def read_results(
    warehouse: Warehouse, wanted: Filter, columns: Sequence[str] = COLUMNS, set_aside_too: bool = False
) -> pd.DataFrame:
    """In no order. Times are in UTC, numbers are floats, and NULL is NaN.

    With `set_aside_too`, it has every row and figure as stored. Otherwise it has only what may be judged.
    """
    selected = [trials.c[name] if set_aside_too else as_judged(name) for name in columns]
    dtypes = {name: _DTYPES.get(trials.c[name].type.python_type, "datetime64[us, UTC]") for name in columns}
    with warehouse.reading() as connection:
        query = sa.select(*selected).where(*wanted.conditions(connection))
        query = query if set_aside_too else query.where(trials.c.set_aside.is_(None))
        batches = connection.execute(query.execution_options(yield_per=_ROWS_AT_ONCE)).partitions()
        frames = [frame_of(rows, dtypes) for rows in batches]
    return pd.concat(frames, ignore_index=True) if frames else frame_of([], dtypes)


def frame_of(rows: Sequence[Sequence[object]], dtypes: dict[str, str]) -> pd.DataFrame:
    columns = zip(*rows, strict=True) if rows else [()] * len(dtypes)
    return pd.DataFrame(
        {name: pd.Series(values, dtype=dtypes[name]) for name, values in zip(dtypes, columns, strict=True)}
    )
