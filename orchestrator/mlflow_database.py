"""MLflow's SQLite database: made whole or not at all, and free to move with its output."""

import re
import shutil
import sqlite3
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from urllib.parse import unquote, urlsplit

from filelock import FileLock
from sqlalchemy import URL, make_url

from orchestrator.spec import ARTIFACTS
from pipelines.places import Place
from pipelines.storage import atomic, remove

BESIDE_DATABASE = "samestep.beside_database"
"""The tag of an experiment whose artifacts lie in the database's folder, wherever that is."""

_FILLED_BY_MIGRATIONS = ("alembic_version", "workspaces")
_LOCATIONS = (
    ("experiments", "artifact_location"),
    ("runs", "artifact_uri"),
    ("logged_models", "artifact_location"),
    ("model_versions", "source"),
    ("model_versions", "storage_location"),
)


def database_file(uri: str) -> Path | None:
    """Return the file that an SQLite URI names, or None for any other store."""
    if not uri.startswith("sqlite"):
        return None
    name = make_url(uri).database or ":memory:"
    if name.startswith("file:"):
        name = unquote(urlsplit(name).path)
    return None if name == ":memory:" else Path(name).absolute()


@contextmanager
def prepared(uri: str, artifacts: Place | None) -> Iterator[None]:
    """Get an SQLite database ready for a job, and keep other jobs from doing so meanwhile."""
    file = database_file(uri)
    if not (file and artifacts):
        yield
        return
    file.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(file.parent / ".mlflow.lock"):
        _clear_caches(uri)
        if not file.exists() or _is_half_made(file):
            _create(file.resolve(), artifacts)
        if isinstance(artifacts, Path):
            follow_move(file, artifacts)
        yield


def follow_move(file: Path, artifacts: Path) -> None:
    """Point the database at `artifacts`, if that folder is a moved or copied one of its own."""
    with closing(sqlite3.connect(file, timeout=60)) as database, database:
        tables = _tables(database)
        if "experiment_tags" not in tables:
            return
        for old in _former_places(database, file.parent, artifacts):
            for table, column in _LOCATIONS:
                if table in tables:
                    database.execute(
                        f"UPDATE {table} SET {column} = :new || substr({column}, length(:old) + 1) "
                        f"WHERE substr({column} || '/', 1, length(:old) + 1) = :old || '/'",
                        {"old": old, "new": artifacts.as_uri()},
                    )


def _former_places(database: sqlite3.Connection, folder: Path, artifacts: Path) -> set[str]:
    """Jobs with other outputs may share the database, and their artifacts stay where they are."""
    is_beside = artifacts.parent.resolve() == folder.resolve()
    tags = database.execute(
        "SELECT experiment_id FROM experiment_tags WHERE key = ?", [BESIDE_DATABASE]
    )
    tagged = {experiment for (experiment,) in tags}
    experiments = database.execute("SELECT experiment_id, artifact_location FROM experiments")
    former = set()
    for experiment, location in experiments.fetchall():
        root = re.fullmatch(rf"(file://(.*/{ARTIFACTS}))(/\d+)?", location or "")
        if not root:
            continue
        old = Path(unquote(root[2]))
        if old.resolve() == artifacts.resolve() or (old.exists() and not is_beside):
            continue
        runs = database.execute("SELECT run_uuid FROM runs WHERE experiment_id = ?", [experiment])
        here = Path(f"{artifacts}{root[3] or ''}")
        has_arrived = any((here / run).exists() for (run,) in runs.fetchall())
        if has_arrived or (is_beside and experiment in tagged):
            former.add(root[1])
    return former


def _create(file: Path, artifacts: Place) -> None:
    """MLflow makes its tables in dozens of steps, and cannot go on from the middle of one."""
    from mlflow.entities import ExperimentTag
    from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore

    with tempfile.TemporaryDirectory() as folder:
        made = Path(folder, file.name)
        uri = URL.create("sqlite", database=str(made)).render_as_string()
        store = SqlAlchemyStore(uri, artifacts.as_uri())
        if isinstance(artifacts, Path) and artifacts.parent.resolve() == file.parent:
            store.set_experiment_tag(
                store.DEFAULT_EXPERIMENT_ID, ExperimentTag(BESIDE_DATABASE, "")
            )
        store.engine.dispose()
        for ending in ("-journal", "-wal", "-shm"):  # SQLite would apply these to the new file.
            remove(file.with_name(file.name + ending))
        with atomic(file) as scratch:
            shutil.copyfile(made, scratch)


def _is_half_made(file: Path) -> bool:
    """A whole database has at least its default experiment."""
    with closing(sqlite3.connect(file, timeout=60)) as database:
        tables = _tables(database)
        if tables and "experiments" not in tables:
            return False  # It is another program's, to which MLflow adds its tables.
        for table in tables.difference(_FILLED_BY_MIGRATIONS):
            if database.execute(f'SELECT 1 FROM "{table}" LIMIT 1').fetchone():
                return False
    return True


def _tables(database: sqlite3.Connection) -> set[str]:
    names = database.execute("SELECT name FROM sqlite_master WHERE type = 'table'")
    return {name for (name,) in names if not name.startswith("sqlite_")}


def _clear_caches(uri: str) -> None:
    """MLflow's connections and artifact locations last as long as the process, despite a move."""
    from mlflow.store.model_registry.sqlalchemy_store import SqlAlchemyStore as Registry
    from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore
    from mlflow.tracking._tracking_service.utils import _artifact_repos_cache

    _artifact_repos_cache.clear()
    for store in (SqlAlchemyStore, Registry):
        if engine := store._engine_map.get(uri):
            engine.dispose()
