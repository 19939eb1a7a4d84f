"""Reading the warehouse: a query as a DataFrame, a user's own SQL, and small look-ups."""

import io
import sqlite3
from collections.abc import Collection, Iterator, Sequence
from itertools import islice
from typing import TYPE_CHECKING, Any, NamedTuple

import sqlalchemy as sa

from benchfleet.errors import BadInput
from benchfleet.store.warehouse.connection import Warehouse, raise_if_interrupted
from benchfleet.store.warehouse.schema import DETAILS, campaigns, trial_metrics, trials

if TYPE_CHECKING:  # `benchfleet sql` needs no pandas, which is slow to import.
    import pandas as pd
    import pyarrow as pa

# As Python objects, a million rows would take several gigabytes.
_ROWS_AT_ONCE = 4_000
_ONLY_READS = "a query can only read; give one SELECT"
# Any other pragma takes its argument as a value to set.
_PRAGMAS_THAT_LOOK_UP = {
    *("table_info", "table_xinfo", "table_list", "index_info", "index_xinfo", "index_list"),
    *("foreign_key_list", "foreign_key_check", "integrity_check", "quick_check"),
}
_PRAGMAS_THAT_ACT = {"incremental_vacuum", "optimize", "wal_checkpoint"}


def read_frame(connection: sa.Connection, query: sa.Select[Any]) -> "pd.DataFrame":
    """Returns a query's rows with the same types from either database: times in UTC, numbers as floats."""
    import pandas as pd
    import pyarrow as pa

    types = {str: pa.string(), int: pa.float64(), float: pa.float64(), bool: pa.bool_()}
    fields = pa.schema(
        (name, types.get(column.type.python_type, pa.timestamp("us", "UTC")))
        for name, column in query.selected_columns.items()
    )
    if connection.dialect.name == "postgresql":
        tables = list(_copied(connection, query, fields))
    else:
        batches = connection.execute(query.execution_options(yield_per=_ROWS_AT_ONCE)).partitions()
        tables = [pa.table(list(zip(*rows, strict=True)), schema=fields) for rows in batches]
    table = pa.concat_tables(tables) if tables else fields.empty_table()
    frame: pd.DataFrame = table.to_pandas(types_mapper={pa.bool_(): pd.BooleanDtype()}.get, use_threads=False)
    return frame


def _copied(connection: sa.Connection, query: sa.Select[Any], fields: "pa.Schema") -> Iterator["pa.Table"]:
    """Yields a query's rows by PostgreSQL's COPY, which is twice as fast as fetching them."""
    from pyarrow import csv

    compiled = query.compile(connection, compile_kwargs={"render_postcompile": True})
    statement = f"COPY ({compiled}) TO STDOUT (FORMAT csv, ENCODING 'UTF8')"
    parsing = csv.ParseOptions(newlines_in_values=True, ignore_empty_lines=False)
    # COPY writes NULL as nothing, and empty text as a pair of quotes.
    converting = csv.ConvertOptions(
        column_types=fields,
        null_values=[""],
        strings_can_be_null=True,
        quoted_strings_can_be_null=False,
        true_values=["t"],
        false_values=["f"],
    )
    header = f"{','.join(fields.names)}\n".encode()
    driver: Any = connection.connection.driver_connection
    with driver.cursor().copy(statement, compiled.params) as copy:
        lines = iter(copy)
        while text := b"".join(islice(lines, _ROWS_AT_ONCE)):
            in_one_block = csv.ReadOptions(use_threads=False, block_size=len(header) + len(text))
            yield csv.read_csv(io.BytesIO(header + text), in_one_block, parsing, converting)


def run_sql(warehouse: Warehouse, query: str) -> tuple[list[str], list[tuple[Any, ...]]]:
    """Returns the column names and rows of a user's own query, which can only read."""
    if "\0" in query or query != query.encode(errors="replace").decode():
        raise BadInput("the query is not UTF-8 text")
    with warehouse.reading() as connection:
        driver: Any = connection.connection.driver_connection
        if warehouse.is_shared:
            _require_rows(driver, query)
        else:
            driver.set_authorizer(_authorize)
        try:
            result = connection.exec_driver_sql(query, execution_options={"no_parameters": True})
            if not result.returns_rows:
                raise BadInput(_ONLY_READS)
            return list(result.keys()), [tuple(row) for row in result]
        except sa.exc.DBAPIError as error:
            raise_if_interrupted(error)
            is_refused = getattr(error.orig, "sqlite_errorcode", None) == sqlite3.SQLITE_AUTH
            raise BadInput(_ONLY_READS if is_refused else f"the query failed: {error.orig}") from None


def _authorize(action: int, name: str | None, argument: str | None, *_: object) -> int:
    """Refuses what `query_only` allows: pragmas that write, and ATTACH, which VACUUM INTO uses too."""
    writes = action == sqlite3.SQLITE_ATTACH
    if action == sqlite3.SQLITE_PRAGMA:
        pragma = str(name).lower()
        writes = pragma in _PRAGMAS_THAT_ACT or (argument is not None and pragma not in _PRAGMAS_THAT_LOOK_UP)
    return sqlite3.SQLITE_DENY if writes else sqlite3.SQLITE_OK


def _require_rows(driver: Any, query: str) -> None:
    """Asks PostgreSQL without running the query, since a read-only transaction still runs COPY TO and DO.

    Only a single statement can be prepared, so a script's COMMIT can't end that transaction either.
    """
    encoding = driver.info.encoding
    if error := driver.pgconn.prepare(b"", query.encode(encoding)).error_message:
        raise BadInput(f"the query failed: {error.decode(encoding).removeprefix('ERROR:').strip()}")
    if not driver.pgconn.describe_prepared(b"").nfields:
        raise BadInput(_ONLY_READS)


def stored_suites(warehouse: Warehouse) -> set[str]:
    """Returns the suites that have trials or campaigns, and always the empty name, which stands for none."""
    first = sa.select(sa.func.min(trials.c.suite))
    with warehouse.reading() as connection:
        suites = {"", *connection.scalars(sa.select(campaigns.c.suite).distinct())}
        # From one name to the next in the index: DISTINCT would read every trial.
        name = connection.scalar(first)
        while name is not None:
            suites.add(name)
            name = connection.scalar(first.where(trials.c.suite > name))
    return suites


def gpu_faults(warehouse: Warehouse) -> Sequence[Any]:
    """Returns the rows of `trial_gpus` in which a card said that something is wrong with it."""
    gpus = DETAILS["gpus"].c
    is_bad = sa.or_(
        gpus.corrected_ecc_errors > 0,
        gpus.uncorrected_ecc_errors > 0,
        gpus.xid_count > 0,
        gpus.remap_pending,
        gpus.remap_failed,
        gpus.pcie_generation < gpus.pcie_max_generation,
        gpus.pcie_width < gpus.pcie_max_width,
    )
    with warehouse.reading() as connection:
        return connection.execute(sa.select(*gpus).where(is_bad).order_by(gpus.trial_id, gpus.position)).all()


class StoredNames(NamedTuple):
    """The names of the metrics that jobs report themselves, and of those that suites declared."""

    own: list[str]
    declared: list[str]


def stored_names(warehouse: Warehouse) -> StoredNames:
    """Returns the names in `trial_metrics`, sorted."""
    query = sa.select(trial_metrics.c.name, trial_metrics.c.is_own, trial_metrics.c.is_declared).distinct()
    with warehouse.reading() as connection:
        rows = connection.execute(query).all()
    return StoredNames(
        sorted({row.name for row in rows if row.is_own}),
        sorted({row.name for row in rows if row.is_declared}),
    )


def rows_of_metric(
    connection: sa.Connection,
    name: str,
    columns: Collection[str],
    of_trials: Sequence[sa.ColumnElement[bool]],
) -> Sequence[Any]:
    """Returns one metric's rows of `trial_metrics`, for the trials that meet the conditions."""
    query = sa.select(*(trial_metrics.c[column] for column in columns))
    query = query.join(trials, trials.c.trial_id == trial_metrics.c.trial_id)
    return connection.execute(query.where(trial_metrics.c.name == name, *of_trials)).all()


def own_metrics_of(warehouse: Warehouse, trial_id: str) -> Sequence[Any]:
    """Returns the rows of `trial_metrics` for what one trial's job reported itself, by name."""
    query = trial_metrics.select().where(trial_metrics.c.trial_id == trial_id, trial_metrics.c.is_own)
    with warehouse.reading() as connection:
        return connection.execute(query.order_by(trial_metrics.c.name)).all()
