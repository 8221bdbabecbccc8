"""MLflow's SQLite database through kills and moves, and the cost of opening a run in it."""

import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from mlflow import MlflowClient
from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore
from sqlalchemy import Engine, event

from orchestrator.mlflow_database import BESIDE_DATABASE
from orchestrator.mlflow_entry import Entry
from orchestrator.mlflow_models import log_model, register
from orchestrator.tracking import Address, local_uri
from tests.support import write_lines


def address(output, identity="one", *, database=None, experiment="samestep"):
    uri = local_uri(database or output)
    return Address(uri, experiment, output / "mlartifacts", identity, identity)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def empty(tmp_path_factory):
    """A database with only its default experiment, whose artifacts lie in no test's folder."""
    folder = tmp_path_factory.mktemp("empty")
    Entry(address(folder, experiment="Default"))
    return folder / "mlflow.db"


@pytest.fixture
def first(empty, tmp_path):
    (tmp_path / "first é").mkdir()
    return Path(shutil.copy(empty, tmp_path / "first é")).parent


@pytest.fixture
def statements():
    """Calls each function in the list with every SQL statement, after it has run."""
    watchers = []

    def tell(_connection, _cursor, statement, *_):
        for watcher in watchers:
            watcher(statement)

    event.listen(Engine, "after_cursor_execute", tell)
    yield watchers
    event.remove(Engine, "after_cursor_execute", tell)


def interrupt_at(words):
    def interrupt(statement):
        if words in statement:
            raise KeyboardInterrupt

    return interrupt


def test_a_database_appears_whole_and_a_half_made_one_is_replaced(tmp_path, statements):
    uri = f"sqlite+pysqlite:///{tmp_path}/new/other.db?timeout=20"
    wanted = Address(uri, "samestep", tmp_path / "mlartifacts", "one", "one")
    statements.append(interrupt_at("CREATE TABLE experiment_tags"))
    with pytest.raises(KeyboardInterrupt):
        Entry(wanted)
    assert not (tmp_path / "new" / "other.db").exists()

    with pytest.raises(KeyboardInterrupt):
        SqlAlchemyStore(uri, str(tmp_path))
    statements.clear()
    with pytest.raises(Exception, match="already exists"):
        SqlAlchemyStore(uri, str(tmp_path))
    run_id = Entry(wanted).id
    assert MlflowClient(uri).get_run(run_id).info.run_name == "one"


def test_a_damaged_database_that_holds_runs_is_not_replaced(first):
    run_id = Entry(address(first)).id
    with closing(sqlite3.connect(first / "mlflow.db")) as database:
        database.execute("DROP TABLE tags")
        with pytest.raises(Exception, match="tags"):
            Entry(address(first))
    with closing(sqlite3.connect(first / "mlflow.db")) as database:
        assert (run_id,) in database.execute("SELECT run_uuid FROM runs").fetchall()


@pytest.mark.parametrize("change", ["move", "copy", "copy of an older one", "copy of the database"])
def test_nothing_is_written_to_where_an_output_was(first, tmp_path, change):
    model = write_lines(tmp_path / "model" / "weights", ["1"]).parent
    entry = Entry(address(first))
    entry.attach("before.txt", "before")
    register(entry, log_model(entry, model, 1), "model")
    if change == "copy of an older one":
        entry.client.delete_experiment_tag(entry.experiment_id, BESIDE_DATABASE)
    second = shutil.copytree(first, tmp_path / "second ü")
    if change == "move":
        shutil.rmtree(first)
    if change == "copy of the database":
        shutil.rmtree(second / "mlartifacts")
    before = contents(first)

    for identity in ("one", "another"):
        entry = Entry(address(second, identity))
        entry.attach("after.txt", "after")
        register(entry, log_model(entry, model, 2), "model")
        assert (second / "mlartifacts" / entry.id / "artifacts" / "after.txt").exists()
    assert contents(first) == before
    assert entry.client.get_model_version_download_uri("model", "1").startswith(second.as_uri())


def test_outputs_that_share_a_database_keep_their_own_artifacts(first, tmp_path):
    other = address(tmp_path / "other", database=first, experiment="other")
    Entry(other).attach("a.txt", "a")
    Entry(address(first))
    entry = Entry(other)
    assert [file.path for file in entry.client.list_artifacts(entry.id)] == ["a.txt"]


def test_an_entry_opens_without_reading_histories_and_stores_no_step_twice(first, statements):
    points = [(step, {"a": step, "b": -step}) for step in range(1, 1201)]
    entry = Entry(address(first))
    assert entry.logged_through == -1
    entry.log(points[:100])
    entry.mark_logged(100)

    # MLflow stores a thousand points at a time, so this fails in the middle.
    inserts = []

    def fail_the_second_insert(statement):
        if statement.startswith("INSERT INTO metrics"):
            inserts.append(statement)
            if len(inserts) == 2:
                raise OSError("the store is down")

    statements.append(fail_the_second_insert)
    with pytest.raises(Exception, match="the store is down"):
        entry.log(points)
    entry.log(points[:800])

    seen = []
    statements[:] = [seen.append]
    entry = Entry(address(first), entry.id)
    assert seen
    assert not [statement for statement in seen if "FROM metrics" in statement]
    assert entry.logged_through == 100
    entry.log(points[100:])
    for key in ("a", "b"):
        steps = [point.step for point in entry.client.get_metric_history(entry.id, key)]
        assert sorted(steps) == list(range(1, 1201))
