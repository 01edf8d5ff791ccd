"""Repairs a data folder and its database, before any run is served."""

import contextlib

from sqlalchemy import select

from bellwire_storage import database, files, recovery
from bellwire_storage.failures import failing
from bellwire_storage.records import StorageError
from bellwire_storage.store import Store, essential
from bellwire_storage.tables import RunRow


def start(store: Store) -> list[str]:
    """Opens the store, clears up after a crash, and registers the runs that the database lacks.

    Returns what the operator should be told.
    """
    with failing():
        store.lock()
        findings = _check_database(store)
        store.open(lock=False)
        _clear_leftovers(store)
        store.disk.fill_reserve()
        intact = {each.id for each in store.identities() if not each.damage}
        for path in sorted(store.disk.runs.iterdir()):
            if path.name not in intact and any(path.glob("*.safetensors")):
                try:
                    _register(store, files.Folder(path))
                except StorageError as error:
                    findings.append(
                        f"The database has no intact run for {path}, which stays as it is: {error}"
                    )
    return findings


def _check_database(store: Store) -> list[str]:
    """Moves a damaged SQLite file aside if manifests can replace it, and returns messages for the operator.

    It also leaves a marker that tells commands whether the database is outside the data folder.
    """
    with contextlib.suppress(OSError):
        marker = store.data_dir / "database-elsewhere"
        if store.url:
            marker.touch()
        else:
            marker.unlink()
    path = store.disk.database
    if store.url or not any(store.disk.runs.glob(f"*/{files.MANIFEST}")) or not database.is_damaged(path):
        return []
    return [f"The database {path} is damaged, and has been moved to {database.set_aside(path)}"]


def _clear_leftovers(store: Store) -> None:
    """Finishes the creations and the deletions that a crash cut short, and removes all transfers."""
    with store.transaction() as session:
        run_ids = session.scalars(select(RunRow.id)).all()
    for run_id in run_ids:
        store.disk.admit(run_id)
        if store.disk.is_deleted(run_id):
            store.delete(run_id)
    store.disk.clear_leftovers()


@essential
def _register(store: Store, folder: files.Folder) -> None:
    with store.transaction() as session:
        recovery.register(session, folder)
