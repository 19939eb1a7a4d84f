"""Opening the warehouse."""

import sqlite3
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import sqlalchemy as sa
from filelock import FileLock

from benchfleet.errors import BadInput, BenchfleetError
from benchfleet.settings import Settings

# Not Alembic's default name: the warehouse may share a database with Airflow, which uses that.
VERSION_TABLE = "benchfleet_version"
_WRITER_LOCK_ID = 0x62656E6368
_ANALYSIS_LOCK_ID = _WRITER_LOCK_ID + 1
_LOCK_PATIENCE_S = 600


class WarehouseUnavailable(BenchfleetError):
    """The database can't be reached or written just now."""


@dataclass(frozen=True)
class Warehouse:
    """The SQL database of results, in SQLite or PostgreSQL."""

    engine: sa.Engine
    unstable_pct: float
    """How far a night's times may drift or split before it is unstable, and has no means."""

    @classmethod
    def of(cls, settings: Settings) -> Self:
        """Returns the warehouse that the settings name. Only `open_warehouse` checks its schema."""
        given = settings.warehouse_url or f"sqlite:///{settings.home / 'warehouse.db'}"
        try:
            url = sa.make_url(given)
            if url.drivername in ("postgres", "postgresql"):
                url = url.set(drivername="postgresql+psycopg")
            if url.get_backend_name() == "sqlite" and url.database and url.database != ":memory:":
                Path(url.database).parent.mkdir(parents=True, exist_ok=True)
                options = {"timeout": _LOCK_PATIENCE_S}
            elif url.get_backend_name() == "postgresql":
                options = {"connect_timeout": 10}
            else:
                raise ValueError
            engine = sa.create_engine(url, poolclass=sa.NullPool, connect_args=options)
            return cls(engine, settings.unstable_pct)
        except (sa.exc.ArgumentError, ValueError):
            raise BadInput(
                "BENCHFLEET_WAREHOUSE: give sqlite:///FILE or postgresql://USER@HOST/NAME"
            ) from None
        except ImportError as error:
            raise BadInput(f"{error}; install benchfleet with its postgres extra") from None

    @property
    def is_shared(self) -> bool:
        """Whether it is PostgreSQL, which other machines and programs may use too."""
        return self.engine.dialect.name != "sqlite"

    @property
    def name(self) -> str:
        """Its URL without the password, for messages."""
        return self.engine.url.set(query={}).render_as_string(hide_password=True)

    @contextmanager
    def reading(self) -> Iterator[sa.Connection]:
        """Opens a connection that can only read."""
        with self._connection() as connection:
            if self.is_shared:
                connection.exec_driver_sql("SET TRANSACTION READ ONLY")
            else:
                _when_unlocked(connection, "SELECT COUNT(*) FROM sqlite_master")
                connection.exec_driver_sql("PRAGMA query_only = ON")
                if threading.current_thread() is threading.main_thread():
                    # Python handles a signal only while Python code runs, so SQLite must call some.
                    driver: Any = connection.connection.driver_connection
                    driver.set_progress_handler(lambda: 0, 200_000)
            yield connection

    @contextmanager
    def writing(self) -> Iterator[sa.Connection]:
        """Opens a transaction. Writers take turns, so that two loads of a trial can't both insert it."""
        with self._connection() as connection:
            if self.is_shared:
                connection.exec_driver_sql(f"SELECT pg_advisory_xact_lock({_WRITER_LOCK_ID})")
            else:
                _when_unlocked(connection, "BEGIN IMMEDIATE")
            yield connection
            connection.commit()

    @contextmanager
    def analysing(self) -> Iterator[None]:
        """Holds the lock of analyses, so that two can't tell of one change. Loading goes on meanwhile."""
        if self.is_shared:
            with self._connection() as connection:
                connection.exec_driver_sql(f"SELECT pg_advisory_lock({_ANALYSIS_LOCK_ID})")
                connection.commit()  # The lock lasts as long as the connection.
                yield
        else:
            with FileLock(f"{self.engine.url.database}.analysis.lock"):
                yield

    @contextmanager
    def _connection(self) -> Iterator[sa.Connection]:
        try:
            with self.engine.connect() as connection:
                if self.is_shared:
                    connection.exec_driver_sql("SET TIME ZONE 'UTC'")
                yield connection
        except sa.exc.DBAPIError as error:
            raise_if_interrupted(error)
            raise WarehouseUnavailable(f"the warehouse at {self.name} failed: {error.orig}") from error
        except self.engine.dialect.loaded_dbapi.Error as error:  # COPY goes past SQLAlchemy.
            raise WarehouseUnavailable(f"the warehouse at {self.name} failed: {error}") from error


def raise_if_interrupted(error: sa.exc.DBAPIError) -> None:
    """Raises KeyboardInterrupt if Ctrl-C ended a SQLite query, which `sqlite3` reports as a failed one."""
    if getattr(error.orig, "sqlite_errorcode", None) == sqlite3.SQLITE_INTERRUPT:
        raise KeyboardInterrupt from None


def _when_unlocked(connection: sa.Connection, statement: str) -> None:
    """Waits for another writer in short turns, because Ctrl-C can't end SQLite's own wait."""
    deadline_s = time.monotonic() + _LOCK_PATIENCE_S
    connection.exec_driver_sql("PRAGMA busy_timeout = 200")
    while True:
        try:
            connection.exec_driver_sql(statement).close()
            break
        except sa.exc.OperationalError as error:
            is_locked = getattr(error.orig, "sqlite_errorcode", None) == sqlite3.SQLITE_BUSY
            if not is_locked or time.monotonic() > deadline_s:
                raise
    connection.exec_driver_sql(f"PRAGMA busy_timeout = {_LOCK_PATIENCE_S * 1000}")
