"""Opens a database, and brings its schema up to date."""

import contextlib
import sqlite3
import time
from pathlib import Path
from typing import Any

from alembic import command
from alembic.config import Config
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory
from sqlalchemy import URL, Engine, create_engine, event, make_url
from sqlalchemy.exc import ArgumentError, SQLAlchemyError

from bellwire_storage.records import StorageError, Unreadable

# Without these, a database that has gone silent would hold storage up for many minutes.
POSTGRES_TIMEOUTS = {"connect_timeout": "5", "tcp_user_timeout": "15000", "keepalives_idle": "10"}


def connect(url: str | URL) -> Engine:
    try:
        url = make_url(url)
        if url.get_backend_name() == "postgresql":
            url = url.set(drivername="postgresql+psycopg", query={**POSTGRES_TIMEOUTS, **url.query})
        # An unescaped @ in a password puts the rest of the password in the host, which errors would print.
        if url.get_backend_name() not in ("sqlite", "postgresql") or "@" in (url.host or ""):
            raise ValueError
        if url.get_backend_name() == "sqlite" and url.database in (None, "", ":memory:"):
            raise ValueError
        engine = create_engine(url, pool_pre_ping=True, hide_parameters=True)
    except (ArgumentError, ValueError):
        # The error would quote the URL, and with it the password.
        raise StorageError(
            "the database must be sqlite:///PATH or postgresql://USER:PASSWORD@HOST/NAME, "
            "with any @, : or / in the password percent-encoded"
        ) from None
    if engine.dialect.name == "sqlite":
        event.listen(engine, "connect", _prepare_sqlite)
        # Left to itself the driver begins no transaction before a SELECT or a CREATE TABLE.
        event.listen(engine, "begin", lambda connection: connection.exec_driver_sql("BEGIN"))
    try:
        _migrate(engine)
    finally:
        engine.dispose()
    return engine


def shrink(engine: Engine | None) -> None:
    """Truncates SQLite's write-ahead log to free disk space. A failure is ignored."""
    if engine and engine.dialect.name == "sqlite":
        with contextlib.suppress(SQLAlchemyError, sqlite3.Error), engine.connect() as connection:
            connection.connection.cursor().execute("PRAGMA wal_checkpoint(TRUNCATE)")


def is_damaged(path: Path) -> bool:
    """Returns whether an SQLite file is corrupt. One that is absent, or cannot be opened just now, is not."""
    try:
        with contextlib.closing(
            sqlite3.connect(f"{path.absolute().as_uri()}?mode=rw", uri=True)
        ) as connection:
            return bool(connection.execute("PRAGMA quick_check(1)").fetchone() != ("ok",))
    except sqlite3.Error as error:
        return error.sqlite_errorname.startswith(("SQLITE_CORRUPT", "SQLITE_NOTADB"))
    except UnicodeError:
        return True


def set_aside(path: Path) -> Path:
    """Renames an SQLite file with its write-ahead log, and returns its new path."""
    aside = path.with_name(f"damaged-{time.time_ns()}.db")
    for suffix in ("-wal", "-shm", ""):
        with contextlib.suppress(FileNotFoundError):
            Path(f"{path}{suffix}").rename(f"{aside}{suffix}")
    return aside


def _prepare_sqlite(connection: Any, _: object) -> None:
    connection.isolation_level = None
    for pragma in ("journal_mode = WAL", "synchronous = FULL", "foreign_keys = ON"):
        connection.execute(f"PRAGMA {pragma}")


def _migrate(engine: Engine) -> None:
    config = Config()
    config.set_main_option("script_location", "bellwire_storage:migrations")
    with engine.connect() as connection:
        if engine.dialect.name == "sqlite":
            # A migration that rebuilds a table would otherwise cascade into deleting its children.
            connection.connection.cursor().execute("PRAGMA foreign_keys = OFF")
        with connection.begin():
            config.attributes["connection"] = connection
            known = {script.revision for script in ScriptDirectory.from_config(config).walk_revisions()}
            revision = MigrationContext.configure(connection).get_current_revision()
            if revision is not None and revision not in known:
                raise Unreadable(
                    f"the database has schema {revision}, which is from a newer Bellwire; upgrade"
                )
            command.upgrade(config, "head")
