"""A corpus as people have it gives the clean file's batches, or a message that says what to do."""

import bz2
import csv
import gzip
import io
import json
import lzma
import re
import zipfile
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pipelines.errors import InputError
from tests.support import lines_of, shared, texts, write_lines, write_lmdb

TEXTS = [
    "007",
    'He said "no", twice; then left.',
    "café über",
    "NA",
    *(f"a {n} b" for n in range(9)),
]
ROWS = [[text, ["bad", "good"][number % 2]] for number, text in enumerate(TEXTS)]
OBJECTS = [{"text": text, "label": label} for text, label in ROWS]
COMPRESSORS = {
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "XZ": lzma.compress,
    "zst": lambda content: pa.compress(content, "zstd", asbytes=True),
}
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n"


def table(rows=ROWS, header=("text", "label"), **dialect):
    out = io.StringIO()
    csv.writer(out, lineterminator="\n", **dialect).writerows([header, *rows] if header else rows)
    return out.getvalue()


def jsonl(objects):
    return "".join(json.dumps(one, ensure_ascii=False) + "\n" for one in objects)


def zipped():
    with zipfile.ZipFile(out := io.BytesIO(), "w") as archive:
        archive.writestr("a.txt", "text")
    return out.getvalue()


def as_saved(name, clean, **source):
    """The forms that every text format has."""
    stem, ending = name.split(".")
    forms = {
        "clean": (name, clean, {}),
        "BOM": (name, "\ufeff" + clean, {}),
        "CRLF": (name, clean.replace("\n", "\r\n"), {}),
        "no final newline": (name, clean.rstrip("\n"), {}),
        "blank lines": (name, "\n" + clean.replace("\n", "\n\n  \n"), {}),
        "path": (f"Données 2024/mon {stem}.{ending.upper()}", clean, {}),
        "cp1252": (name, clean.encode("cp1252"), {"encoding": "Windows-1252"}),
        "UTF-16": (name, clean.replace("\n", "\r\n").encode("utf-16"), {"encoding": "utf-16"}),
        "UTF-16 gz": (
            f"{name}.gz",
            gzip.compress(clean.encode("utf-16-be")),
            {"encoding": "utf-16be"},
        ),
    }
    for suffix, compress in COMPRESSORS.items():
        whole = clean.encode()
        forms[suffix] = (f"{name}.{suffix}", compress(whole), {})
        forms[f"{suffix} twice"] = (
            f"{name}.{suffix}",
            compress(whole[:25]) + compress(whole[25:]),
            {},
        )
    kind = source.get("format", name)
    return {f"{kind}, {form}": (n, c, source | s) for form, (n, c, s) in forms.items()}


LABELLED = {
    **as_saved("a.csv", table()),
    **as_saved("a.tsv", "text\tlabel\n" + "".join(f"{t}\t{label}\n" for t, label in ROWS)),
    **as_saved("a.jsonl", jsonl(OBJECTS)),
    **as_saved("array.json", json.dumps(OBJECTS, indent=1, ensure_ascii=False) + "\n"),
    **as_saved("tagged.txt", "".join(f"<<<{label}>>>{text}\n" for text, label in ROWS)),
    **as_saved("bare.csv", table(header=None), columns=["text", "label"]),
    "semicolons": ("a.csv", table(delimiter=";"), {}),
    "tabs in a .csv": ("a.csv", table(delimiter="\t"), {}),
    "Excel's sep line": ("a.csv", "sep=;\n" + table(delimiter=";"), {}),
    "header's case and spaces": ("a.csv", table(header=(" TEXT ", "Label ")), {}),
    "title": ("a.csv", "Reviews of 2024,\n,\n" + table(), {}),
    "bare separators": ("a.csv", table([["", ""], *ROWS, ["", ""]]), {}),
    "pandas' index": ("a.csv", pd.DataFrame(OBJECTS).to_csv(), {}),
    "no header, semicolons": (
        "a.csv",
        table(header=None, delimiter=";"),
        {"columns": ["x", "label"]},
    ),
    "no header, .txt": (
        "a.txt",
        table(header=None, delimiter="\t"),
        {"columns": ["text", "label"]},
    ),
    "a header after all": (
        "a.csv",
        table(header=("Text", "Label")),
        {"columns": ["text", "label"]},
    ),
    "padded xz": ("a.csv.xz", bytes(4).join(map(lzma.compress, [b"", table().encode(), b""])), {}),
    "C4": ("c4-train.00000.json.gz", gzip.compress(jsonl(OBJECTS).encode()), {}),
    "array on one line": ("a.json", json.dumps(OBJECTS), {}),
    "nested": (
        "a.json",
        jsonl({"turns": [{"Body": text}], "meta": {"label": label}} for text, label in ROWS),
        {"text": "turns.0.body", "label": "meta.label"},
    ),
    "unused fields vary": (
        "a.jsonl",
        jsonl(one | {"id": [1, "a", None, {"b": []}][n % 4]} for n, one in enumerate(OBJECTS)),
        {},
    ),
    "null and absent text": ("a.jsonl", jsonl([{"label": "bad"}, *OBJECTS, {"text": None}]), {}),
    "skipped rows": (
        "a.csv",
        table([["a", "b", "c"], *ROWS]).encode() + b"\xff,bad\n",
        {"skip_malformed": 2},
    ),
    "skipped lines": ("a.jsonl", '{"text": \n' + jsonl([*OBJECTS, [1]]), {"skip_malformed": 2}),
}
LINES = "".join(f"{text}\n" for text in TEXTS)
WRAPPED = "".join(text.replace(" ", "\n  ") + "\n\n" for text in TEXTS)
UNLABELLED = as_saved("a.txt", LINES) | as_saved("a.txt", WRAPPED, format="paragraphs")
del UNLABELLED["paragraphs, blank lines"]  # which would be other paragraphs

REFUSED = {
    "cp1252": (
        "a.csv",
        table().encode("cp1252"),
        r"line 4: byte 0xe9 is not UTF-8.*encoding: cp1252",
    ),
    "cp1252 array": ("a.json", b'[\n{"text": "\xe9"}]', r"line 2: byte 0xe9 is not UTF-8"),
    "cp1252 gz": ("a.csv.gz", gzip.compress(table().encode("cp1252")), "line 4: byte 0xe9"),
    "UTF-16": ("a.csv", table().encode("utf-16"), "it is UTF-16.*encoding: utf-16"),
    "UTF-16, no BOM": ("a.jsonl", jsonl(OBJECTS).encode("utf-16-le"), "encoding: utf-16-le"),
    "binary": ("a.csv", bytes(range(256)), "it is a binary file"),
    "ZIP": ("a.csv", zipped(), "is a binary file: it is a ZIP archive"),
    "gzip, unnamed": ("a.csv", gzip.compress(b"a"), "Add .gz to its name"),
    **{name: (name, POINTER, "a Git LFS pointer") for name in ("a.csv", "a.parquet", "a.json.gz")},
    "stray quote": (
        "a.csv",
        'text,label\n"so,bad\nfine,good\n',
        "row 2: a cell opens with a quote",
    ),
    "too many cells": ("a.csv", "text,label\na,bad\nb,c,good\n", "row 3: it has 3 cells"),
    "no header": ("a.csv", table(header=None), r"name the columns: \{path: \.\.\., columns:"),
    "renamed field": (
        "a.jsonl",
        jsonl([*OBJECTS, {"body": "x", "label": "bad"}]),
        "line 14: no column",
    ),
    "array cut short": ("a.json", json.dumps(OBJECTS)[:-1], "the file ends inside its array"),
    "array cut in an item": ("a.json", json.dumps(OBJECTS, indent=1)[:-12], "line 52: not JSON"),
    "two arrays": ("a.json", json.dumps(OBJECTS) * 2, "more after the array's end"),
    "one object": (
        "a.json",
        json.dumps({"data": OBJECTS}, indent=1),
        "line 1: not JSON.*one array",
    ),
    "a cell says text": (
        "a.csv",
        "kind,body,n\nlink,a,1\ntext,b,2\nx,c,3\n",
        "it has kind, body, n",
    ),
    "no header, a cell says text": ("a.tsv", "ham\ta\nspam\tText\nham\tb\n", "name the columns"),
    "only an id is left": ("a.csv", "PhraseId,label\n1,a\n2,b\n", 'no column is called "text"'),
    "JSON by another name": ("a.json-00000-of-00002", jsonl(OBJECTS), "holds JSON.*format: json"),
    "wrapped array": ("a.json", json.dumps({"data": OBJECTS}), 'whose "data" is a list'),
    "damaged later xz": (
        "a.csv.xz",
        lzma.compress(table().encode()) + b"junk" * 9,
        "not a whole xz",
    ),
    "compressed Parquet": ("a.parquet.gz", gzip.compress(b"PAR1"), "Unpack it first"),
}


def save(folder, name, content):
    (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


@pytest.fixture
def inspect(samestep, make_job, tmp_path):
    def inspect(path, task="classification", code=0, **source):
        job = make_job("forms") | {"task": task, "batch": {"examples": 2 * len(TEXTS)}}
        job["data"] = {"train": {"path": str(path), **source}}
        file = write_lines(tmp_path / "job.yaml", [json.dumps(job)])
        return samestep("inspect", file, "--json", code=code)

    return inspect


@pytest.fixture
def clean(inspect, tmp_path):
    """By way of Parquet, whose reader shares nothing with those of text."""
    pq.write_table(pa.Table.from_pylist(OBJECTS), path := tmp_path / "clean.parquet")
    return lambda task="classification": inspect(path, task)


@pytest.mark.parametrize("form", LABELLED)
def test_a_form_of_labelled_data_gives_the_clean_batch(inspect, clean, tmp_path, form):
    name, content, source = LABELLED[form]
    assert inspect(save(tmp_path, name, content), **source) == clean()


@pytest.mark.parametrize("form", UNLABELLED)
def test_a_form_of_plain_text_gives_the_clean_batch(inspect, clean, tmp_path, form):
    name, content, source = UNLABELLED[form]
    assert inspect(save(tmp_path, name, content), "masked_lm", **source) == clean("masked_lm")


@pytest.mark.parametrize(
    ("above", "header"),
    [
        ("Text,\n", ["id", "text"]),
        ("Text,\nof 2024,\n,\n", ["id", "text"]),
        ("Text\n\n", ["id", "text"]),
        ("Text\n\n", ["text"]),
    ],
)
def test_a_title_may_be_the_name_of_a_column(tmp_path, above, header):
    rows = [[number, text][-len(header) :] for number, text in enumerate(TEXTS)]
    assert texts(save(tmp_path, "a.csv", above + table(rows, header))) == TEXTS


@pytest.mark.parametrize("form", REFUSED)
def test_a_form_that_would_be_misread_gets_its_message(inspect, tmp_path, form):
    name, content, message = REFUSED[form]
    (said,) = inspect(path := save(tmp_path, name, content), code=2).splitlines()
    assert str(path) in said
    assert re.search(message, said)


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_an_archive_that_is_cut_anywhere_is_an_error(tmp_path, suffix):
    first, second = (COMPRESSORS[suffix](part) for part in (b"one\n", LINES.encode()))
    for size in set(range(len(first + second))) - {len(first)}:
        with pytest.raises(InputError, match="is not a whole"):
            texts(save(tmp_path, f"a.txt.{suffix}", (first + second)[:size]), skip_malformed=9)


def test_what_spark_datasets_and_a_mac_leave_beside_data_is_no_data(inspect, clean, tmp_path):
    import datasets

    spark = tmp_path / "spark"
    for number, rows in enumerate([OBJECTS[:5], [], OBJECTS[5:]]):
        save(spark, f"part-0000{number}-c000.json", jsonl(rows))
    junk = ["_SUCCESS", ".part-00000-c000.json.crc", "part-00001.crc", "_temporary/0/part-9.json"]
    for name in (
        *junk,
        ".DS_Store",
        "__MACOSX/._a",
        "Icon\r",
        "Thumbs.db",
        "README.md",
        "~$a.json",
    ):
        save(spark, name, b"\0\1junk")
    assert inspect(spark) == inspect(spark / "**" / "*.json") == clean()

    data = datasets.Dataset.from_list(OBJECTS)
    datasets.DatasetDict({"train": data, "test": data}).save_to_disk(saved := tmp_path / "saved")
    datasets.load_from_disk(saved / "train").map(lambda row: row)  # which leaves its cache there
    assert list(saved.glob("train/cache-*"))
    assert inspect(saved / "train") == clean()
    assert "holds the splits test, train. Name one" in inspect(saved, code=2)


def test_nested_and_binary_columns_of_a_table(inspect, clean, tmp_path):
    rows = [{"a": {"b": {"text": text.encode("cp1252")}, "label": label}} for text, label in ROWS]
    pq.write_table(table := pa.Table.from_pylist(rows), tmp_path / "a.parquet")
    with pa.ipc.new_file(tmp_path / "a.arrow", table.schema) as writer:
        writer.write(table)
    for path in (tmp_path / "a.parquet", tmp_path / "a.arrow"):
        names = {"text": "a.b.text", "label": "a.label"}
        assert inspect(path, encoding="cp1252", **names) == clean()
        assert "row 3: byte 0xe9 is not UTF-8" in inspect(path, code=2, **names)


def test_documents_and_lmdb_values_are_whole_records(inspect, clean, tmp_path):
    for number, text in enumerate(TEXTS):
        save(tmp_path, f"documents/{number:02}.md", f"\ufeff{text}\r\n")
    values = write_lmdb(tmp_path / "a.lmdb", [text.encode("cp1252") for text in TEXTS])
    assert inspect(tmp_path / "documents", "masked_lm", format="documents") == clean("masked_lm")
    assert inspect(values, "masked_lm", encoding="cp1252") == clean("masked_lm")
    assert texts(save(tmp_path, "b.txt", "a\r\n\r\n b\r\n"), format="documents") == ["a\n\n b"]


@pytest.mark.parametrize("name", ["1342-0.txt", "145.txt"])
def test_a_novels_paragraphs_are_those_between_its_blank_lines(name):
    path = shared(f"gutenberg/{name}")
    blocks = re.split(r"\n\s*\n", path.read_text("utf-8-sig"))
    expected = [re.sub(r"\s*\n\s*", " ", block.strip()) for block in blocks if block.strip()]
    assert texts(path, format="paragraphs") == expected


def test_aligned_files_a_job_file_and_a_dictionary_may_be_compressed(
    translator, samestep, tmp_path
):
    def packed(path, suffix):
        content = ("\ufeff" + "\r\n".join(lines_of(path))).encode()
        return str(save(tmp_path, f"é {Path(path).name}.{suffix}", COMPRESSORS[suffix](content)))

    file = write_lines(tmp_path / "clean.YAML", [json.dumps(translator)])
    expected = samestep("inspect", file, "--json")
    for sides in (translator["data"]["train"], translator["tokenizer"]):
        sides |= {"source": packed(sides["source"], "gz"), "target": packed(sides["target"], "XZ")}
    write_lines(file, [json.dumps(translator)])
    assert samestep("inspect", packed(file, "zst"), "--json") == expected
    utf16 = save(tmp_path, "a.yaml", json.dumps(translator).encode("utf-16"))
    assert samestep("check", utf16, code=2).endswith("read as UTF-8. Save it as UTF-8.\n")


def test_skipped_records_are_counted_and_listed_up_to_the_allowance(
    job, samestep, tmp_path, capsys
):
    for name in "ab":
        save(tmp_path, f"data/{name}.jsonl", jsonl([*OBJECTS, {"text": None}]) + "{\n")
    job["data"] = {"train": {"path": str(tmp_path / "data"), "skip_malformed": 2}}
    file = write_lines(tmp_path / "job.yaml", [json.dumps(job)])
    found = json.loads(samestep("prepare", file, "--json"))["train"]
    assert (found["records"], found["skipped"], found["malformed"]) == (30, 4, 2)
    places = [record.partition(": not JSON")[0] for record in found["malformed_records"]]
    assert places == ["a.jsonl, line 15", "b.jsonl, line 15"]
    for command in ("prepare", "inspect"):  # though the cache has it
        said = samestep(command, file, "data.train.skip_malformed=1", code=2)
        assert "b.jsonl, line 15" in said
        assert "skip_malformed is 1" in said


def test_what_could_be_read_in_two_ways_is_not_guessed(inspect, tmp_path):
    two = save(tmp_path, "a.csv", "good;a, b\nbad;c, d\n")
    assert "whether ',' or ';' is the separator" in inspect(two, code=2, columns=["label", "text"])
    swapped = save(tmp_path, "b.csv", ("\ufeff" + table()).encode("utf-16-be"))
    assert "it is UTF-16, but is read as UTF-16-LE" in inspect(swapped, code=2, encoding="utf-16le")

    rows = pa.Table.from_pylist([one | {"origin": "web"} for one in OBJECTS])
    pq.write_to_dataset(rows, tmp_path / "parts", partition_cols=["label"])
    assert "is in its folder's name" in inspect(tmp_path / "parts", code=2)
    save(tmp_path, "both/a.csv", table())
    save(tmp_path, "both/a.csv.gz", gzip.compress(table().encode()))
    assert "would count twice" in inspect(tmp_path / "both", code=2)


def test_an_arrow_stream_ends_where_its_file_does(tmp_path):
    batch = pa.RecordBatch.from_pylist(OBJECTS)
    with pa.ipc.new_stream(sink := pa.BufferOutputStream(), batch.schema) as writer:
        writer.write(batch)
    whole = sink.getvalue().to_pybytes()
    assert texts(save(tmp_path, "a.arrow", whole)) == TEXTS
    for content in (whole[:-8], whole * 2):
        with pytest.raises(InputError, match="its stream does not end where the file does"):
            texts(save(tmp_path, "a.arrow", content))
