"""Opens a database, and brings its schema up to date."""

from typing import Any

from alembic import command
from alembic.config import Config
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory
from sqlalchemy import URL, Engine, create_engine, event, make_url
from sqlalchemy.exc import ArgumentError

from bellwire_storage.records import StorageError, Unreadable

# Without these, a database that has gone silent would hold storage up for many minutes.
POSTGRES_TIMEOUTS = {"connect_timeout": "5", "tcp_user_timeout": "15000", "keepalives_idle": "10"}


def connect(url: str | URL) -> Engine:
    try:
        url = make_url(url)
        if url.get_backend_name() == "postgresql":
            url = url.set(drivername="postgresql+psycopg", query={**POSTGRES_TIMEOUTS, **url.query})
        # A bare @ in a password leaves the rest of it in the host, which errors name.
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
    _migrate(engine)
    return engine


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
            if (revision := MigrationContext.configure(connection).get_current_revision()) not in {
                None,
                *known,
            }:
                raise Unreadable(
                    f"the database has schema {revision}, which is from a newer Bellwire; upgrade"
                )
            command.upgrade(config, "head")
    engine.dispose()
