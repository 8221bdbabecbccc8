"""Sources at an address, on a server of the tests' own. tests/orchestrator/test_s3.py has S3."""

import gzip
import json
import pickle
import uuid
from datetime import timedelta

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pipelines.errors import InputError
from pipelines.remote import Refused, Unreachable
from tests.pipelines.sources.servers import OWNER, serving
from tests.support import batch_of, dataset, free_port, lines_of, texts, write_lines


@pytest.fixture
def site(tmp_path, monkeypatch, files):
    """A folder, and its address under each scheme."""
    lines, folder = lines_of(files / "train.txt"), tmp_path / "served" / uuid.uuid4().hex
    write_lines(folder / "text" / "é one.txt", lines[:30])
    (folder / "text" / "é two.TXT.gz").write_bytes(gzip.compress("\n".join(lines[30:]).encode()))
    write_lines(folder / "text" / "README.md", ["No data."])
    write_lines(folder / "all.jsonl", [json.dumps({"text": line}) for line in lines])
    pq.write_table(pa.table({"text": lines}), folder / "all.parquet", row_group_size=9)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "copies"))
    monkeypatch.setattr("pipelines.dataset.PIECE_BYTES", 3000)
    monkeypatch.setattr("pipelines.retries.FIRST_PAUSE_SECONDS", 0.001)
    with serving(folder.parent) as url:
        monkeypatch.setenv("HF_ENDPOINT", url)
        monkeypatch.setenv("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", url)
        roots = {"web": f"{url}/web/", "hf": f"hf://datasets/{OWNER}/", "gs": "gs://"}
        yield folder, {scheme: root + folder.name for scheme, root in roots.items()}


@pytest.mark.parametrize(
    ("scheme", "paths"),
    [
        ("web", ["all.parquet"]),
        ("web", ["all.jsonl?download=true"]),
        ("web", ["text/%C3%A9%20one.txt", "text/é two.TXT.gz"]),
        *(
            (s, [path])
            for s in ("hf", "gs")
            for path in ("all.parquet", "*.jsonl", "text", "t*/é*")
        ),
    ],
    ids=str,
)
def test_a_remote_source_gives_the_local_files_batches(site, job, scheme, paths):
    remote = job | {"data": job["data"] | {"train": [f"{site[1][scheme]}/{p}" for p in paths]}}
    assert batch_of(remote, step=3) == batch_of(job, step=3)


@pytest.mark.parametrize("scheme", ["web", "hf", "gs"])
def test_a_changed_file_of_the_same_size_is_read_anew(site, scheme):
    folder, address = site[0], f"{site[1][scheme]}/a.txt"
    write_lines(folder / "a.txt", ["old"])
    before = dataset(address)
    assert [one["text"] for one in pickle.loads(pickle.dumps(before)).records()] == [["old"]]
    key = before.key
    write_lines(folder / "a.txt", ["new"])
    assert (dataset(address).key != key, texts(address)) == (True, ["new"])


@pytest.mark.parametrize(
    ("scheme", "ending", "message"),
    [
        ("web", "/none.txt", "there is no http.*none.txt"),
        ("hf", "/al.parquet", "does not exist. Did you mean all.parquet"),
        ("gs", "/al.parquet", "does not exist. Did you mean all.parquet"),
        ("hf", "-other/a.txt", "there is no data set hf://.*HF_TOKEN"),
        ("gs", "-other/a.txt", "there is no bucket gs://"),
    ],
)
def test_a_wrong_address_is_named(site, scheme, ending, message):
    with pytest.raises(InputError, match=message):
        texts(site[1][scheme] + ending)


def test_a_web_page_and_a_broken_download_are_no_corpus(site, monkeypatch):
    monkeypatch.setattr("pipelines.retries.PATIENCE_SECONDS", 0)
    web = site[1]["web"]
    for address, message in (
        (f"{web}/text", "it is a web page"),
        (f"{web}/all.jsonl?cut=1", "could not be read"),
    ):
        with pytest.raises(Unreachable, match=message):
            texts(address)


def test_a_server_that_has_never_answered_is_not_waited_for(monkeypatch):
    pauses = []
    monkeypatch.setattr("pipelines.retries.time.sleep", pauses.append)
    with pytest.raises(Unreachable, match="Check the address"):
        texts(f"http://127.0.0.1:{free_port()}/a.txt")
    assert len(pauses) == 2


@pytest.mark.parametrize(
    ("scheme", "status"), [("web", 429), ("web", 503), ("hf", 429), ("hf", 503), ("gs", 503)]
)
def test_an_outage_is_waited_out(site, files, monkeypatch, scheme, status):
    # The clients' own retries would only slow the test.
    monkeypatch.setattr("pipelines.remote._GOOGLE_RETRIES", timedelta(milliseconds=1))
    monkeypatch.setattr("huggingface_hub.utils._http.time.sleep", lambda _: None)
    outage = write_lines(site[0].parent / "outage", [status])
    monkeypatch.setattr("pipelines.dataset.PIECE_BYTES", 1 << 20)
    assert texts(f"{site[1][scheme]}/all.jsonl") == lines_of(files / "train.txt")
    assert len(lines_of(outage)) > 3


@pytest.mark.parametrize("scheme", ["web", "hf", "gs"])
def test_a_refusal_is_not_retried(site, scheme):
    outage = write_lines(site[0].parent / "outage", [403])
    with pytest.raises(Refused, match="your access"):
        texts(f"{site[1][scheme]}/all.jsonl")
    assert len(set(lines_of(outage))) == len(lines_of(outage))
