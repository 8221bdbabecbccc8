"""Input past a limit is refused within a cap on memory and on processor time."""

import gzip
import json
import subprocess
import sys

import pytest

from orchestrator.yaml_text import MAX_DEPTH, parse_yaml
from pipelines.errors import InputError
from tests.support import ROOT, texts, write_lines

# Each attempt may take 400 MB beyond what the imports hold, and 20 seconds of the processor.
CAPPED = """
import json, resource, sys, time
import psutil
from orchestrator.study.spec import load
from pipelines.dataset import Dataset
from pipelines.errors import InputError
from pipelines.recipes import TaskOptions
from pipelines.sources.source import Source
from pipelines.vocabularies import from_dictionary
from pathlib import Path

def read(path, format):
    source, fields = Source(path=path, format=format), TaskOptions(type="any").fields
    for _ in Dataset.of("data", [source], fields).records():
        pass

readers = {"job": lambda p, _: load(p), "dictionary": lambda p, _: from_dictionary(Path(p))}
read(sys.argv[1], "text")  # which starts the threads and the allocators
resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data + (400 << 20), -1))
for name, path, kind in json.load(sys.stdin):
    resource.setrlimit(resource.RLIMIT_CPU, (int(time.process_time()) + 20, -1))
    try:
        readers.get(kind, read)(path, kind)
    except InputError as error:
        print(json.dumps([name, str(error)]), flush=True)
"""
LAUGHS = "a0: &a0 [x, x]\n" + "".join(
    f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(25)
)
MERGES = "a0: &a0 {x: 1}\n" + "".join(
    f"a{n + 1}: &a{n + 1} {{<<: [*a{n}, *a{n}]}}\n" for n in range(99)
)
GRID = json.dumps({"sweep": {f"model.config.k{n}": list(range(10)) for n in range(30)}})
WORDS = b"word " * 200 + b"\n"
# What each is, how it starts, what it repeats for 4 GiB, and the message.
CASES = {
    "a line": ("text", b"", b"x", "line 1: the record is over 32 MiB"),
    "a paragraph": ("paragraphs", b"", WORDS, "line 1: the record is over 32 MiB"),
    "a document": ("documents", b"", WORDS, "the record is over 32 MiB"),
    "a document of short lines": ("documents", b"", b"ab\n", "the record is over"),
    "a tagged record": ("tagged", b"<<<a>>>", WORDS, "the record is over 32 MiB"),
    "a crawled page": (
        "wet",
        b"WARC/1.0\nWARC-Type: conversion\nContent-Length: 4000000000\n\n",
        WORDS,
        "the record is over 32 MiB",
    ),
    "a page's header": ("wet", b"WARC/1.0\n", b"a: b\n", "its header does not end"),
    "an open quote": ("csv", b'text\n"', WORDS, "row 2: a cell opens with a quote"),
    "a row of endless cells": ("csv", b'text\n"', WORDS + b'","', "row 2: "),
    "an array's item": ("json", b'[{"text": "', b"x", "the record is over 32 MiB"),
    "nested JSON": ("jsonl", b'{"text": "a", "b": ' + b"[" * 10**6 + b"\n", b"", "over 200 levels"),
    "a nested array": ("json", b'[{"a": ', b"[", "nested too deeply"),
    "a job file": ("job", b"", b"# x\n", "is over 1 MiB"),
    "nested YAML": ("job", b"a: " + b"[" * 500_000, b"", "nested over 32 levels"),
    "aliases": ("job", LAUGHS.encode(), b"", "aliases written out, it has over 100,000 values"),
    "merges": ("job", MERGES.encode(), b"", "aliases written out"),
    "a long alias": (
        "job",
        b"a: &a " + b"x" * 500_000 + b"\nb: [" + b"*a, " * 9999 + b"]",
        b"",
        "4 MiB",
    ),
    "an alias of itself": ("job", b"a: &a [*a]", b"", "nested over 32 levels"),
    "a sweep": ("job", GRID.encode(), b"", "runs, of at most 1,000"),
    "a dictionary": ("dictionary", b"", b" " * 1000 + b"\n", "is over 32 MiB"),
}


@pytest.fixture(scope="module")
def messages(tmp_path_factory):
    folder, attempts = tmp_path_factory.mktemp("limits"), []
    for number, (name, (kind, start, repeated, _)) in enumerate(CASES.items()):
        member = gzip.compress(repeated * ((4 << 20) // (len(repeated) or 1)))
        (path := folder / f"{number}.gz").write_bytes(gzip.compress(start) + member * 1024)
        attempts.append([name, str(path), kind])
    command = [sys.executable, "-c", CAPPED, write_lines(folder / "small.txt", ["a"])]
    ended = subprocess.run(
        command, input=json.dumps(attempts), cwd=ROOT, text=True, capture_output=True
    )
    return dict(map(json.loads, ended.stdout.splitlines())), ended.stderr


@pytest.mark.parametrize("name", CASES)
def test_input_past_a_limit_is_refused_within_the_caps(messages, name):
    said, trouble = messages
    assert CASES[name][3] in said.get(name, ""), trouble[-300:]


def test_input_at_a_limit_is_read(tmp_path):
    assert parse_yaml("[" * MAX_DEPTH + "]" * MAX_DEPTH, "it")
    with pytest.raises(InputError, match="nested over"):
        parse_yaml("[" * (MAX_DEPTH + 1) + "]" * (MAX_DEPTH + 1), "it")
    deep = '{"text": "' + "{" * 300 + '", "b": ' + "[" * 199 + "]" * 199 + "}"
    assert texts(write_lines(tmp_path / "a.jsonl", [deep])) == ["{" * 300]
