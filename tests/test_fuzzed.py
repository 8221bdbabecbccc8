"""Our parsers on any input: a right result, or our own message. An `example` is a past finding."""

import csv
import gzip
import io
import json
import os
import re
from contextlib import suppress
from itertools import count

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from orchestrator.job_file import to_yaml
from orchestrator.study.spec import Study, load
from orchestrator.yaml_text import parse_yaml
from pipelines.errors import InputError
from pipelines.recipes.classification import ClassificationOptions
from pipelines.sources import FORMATS
from pipelines.template import Template
from pipelines.vocabularies import from_dictionary
from tests.support import MASKED, dataset

LABELS = ClassificationOptions(type="classification")
thorough = settings(max_examples=int(os.environ.get("FUZZ_EXAMPLES", 150)))


def pieces(*parts, most=14):
    return st.lists(st.sampled_from(parts), max_size=most).map("".join)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder, numbers = tmp_path_factory.mktemp("fuzzed"), count()

    def saved(ending, text):
        (path := folder / f"{next(numbers)}.{ending}").write_bytes(
            text if isinstance(text, bytes) else text.encode(errors="surrogateescape")
        )
        return path

    return saved


def read(path, size, task=MASKED, **source):
    """Every record and every malformed one, if the file is cut into ranges of `size`."""
    (file,) = dataset(path, task=task, **source).files
    reader = FORMATS[file.format]
    chunks = [chunk for span in reader.cut(file, size) for chunk in reader.read(file, span)]
    rows = [tuple(row.values()) for chunk in chunks for row in chunk.cells.to_pylist()]
    return rows, [record.partition(", ")[2] for chunk in chunks for record in chunk.malformed]


ANYTHING = ("a", "é字", " ", "\n", "\n", "\r\n", "\r", "\ufeff", "\udcff", "\u2028", "\t")
SYNTAX = {
    "text": (),
    "paragraphs": ("\n\n",),
    "tagged": ("<<<", ">>>", "\n<<<x>>>", "\n<<<y>>>"),
    "csv": (",", '"', ",x\n", '"a\nb",y\n', "text,label\n"),
    "tsv": ('"', "\tx\n", '"a\nb"\ty\n'),
    "jsonl": ('{"text": "a", "label": 1}\n', '{"text": null}\n', "{", "[", "]", "}", '"'),
}


@pytest.mark.parametrize("format", SYNTAX)
@thorough
@given(data=st.data(), size=st.integers(1, 30), allowance=st.sampled_from([0, 99]))
def test_records_depend_neither_on_the_cuts_nor_on_compression(
    saved, format, data, size, allowance
):
    header = {"csv": "text,label\n", "tsv": "text\tlabel\n"}.get(format, "")
    path = saved("txt", header + data.draw(pieces(*ANYTHING, *SYNTAX[format] * 2)))
    source = {"format": format, "skip_malformed": allowance}
    source["task"] = MASKED if format in ("text", "paragraphs") else LABELS

    def outcome(path, size):
        try:
            return read(path, size, **source)
        except InputError as error:
            return str(error).replace(str(path), "")

    whole = outcome(path, 1 << 20)
    assert outcome(saved("txt.gz", gzip.compress(path.read_bytes())), size) == whole
    in_ranges = outcome(path, size)
    # Of several mistakes, cutting may come upon a later one first.
    assert isinstance(in_ranges, str) if isinstance(whole, str) else in_ranges == whole


@thorough
@given(
    pieces("a", " ", "\n", "<<<", ">>>", "<<<x>>>", "\n<<<y>>>", "\n <<<>>>"), st.integers(1, 20)
)
def test_tagged_records_are_those_of_a_regular_expression(saved, text, size):
    before, *parts = re.split(r"(?m)^[ \t]*<<<(.*?)>>>", text)
    if before.strip():
        with pytest.raises(InputError, match="comes before the first"):
            read(saved("txt", text), size, LABELS, format="tagged")
    else:
        expected = [(body.strip(), tag) for tag, body in zip(parts[::2], parts[1::2], strict=True)]
        assert read(saved("txt", text), size, LABELS, format="tagged")[0] == expected


CELLS = pieces("a", " ", ",", ";", "\t", '"', "\n", "é", most=5).map(lambda cell: f"x{cell}")


@thorough
@given(st.lists(st.tuples(CELLS, CELLS), max_size=5), st.sampled_from(",;\t"), st.integers(1, 40))
def test_a_table_reads_back_as_python_wrote_it(saved, rows, separator, size):
    csv.writer(out := io.StringIO(), delimiter=separator).writerows([("text", "label"), *rows])
    assert read(saved("csv", out.getvalue()), size, LABELS)[0] == rows


VALUES = st.recursive(
    st.none() | st.booleans() | st.floats() | st.text(max_size=5),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=2), inner, max_size=3)
    ),
    max_leaves=5,
)


@thorough
@given(
    st.lists(st.tuples(st.text(max_size=9), VALUES), max_size=5), st.integers(1, 40), st.booleans()
)
def test_an_array_reads_alike_wherever_its_chunks_end(saved, items, size, indents):
    text = json.dumps(
        [{"other": other, "text": text} for text, other in items], indent=indents or None
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("pipelines.sources.lines.TextFile.chunks.__defaults__", (size,))
        assert read(saved("json", text), 1)[0] == [(text,) for text, _ in items]


@thorough
@given(
    pieces(
        "{", "}", "{mask}", "{text}", "{a:", "soft", "sep", ":", "!r", "3", "0", " ", ".", "[", "é"
    )
)
def test_a_template_is_parsed_or_refused(text):
    try:
        template = Template.parse(text)
    except ValueError as error:
        assert str(error).endswith((".", "brace itself"))
    else:
        assert (template.count("mask"), bool(template.fields)) == (1, True)


@thorough
@given(
    pieces(
        "a",
        "B",
        "##a",
        "é",
        " 7",
        " ",
        "\n",
        "\n",
        "\r\n",
        "[UNK]",
        "<unk>",
        "<s>",
        "\u00a0",
        "$A",
        ":",
    )
)
def test_a_dictionary_keeps_its_order_or_is_refused(saved, text):
    with suppress(InputError):
        tokenizer = from_dictionary(saved("txt", text))
        lines = [line.rstrip("\r") for line in text.split("\n") if line.rstrip("\r").strip(" ")]
        as_listed = [line.strip(" ").split(" ")[0] for line in lines]
        as_in_fairseq = [line.rstrip().rpartition(" ")[0] for line in lines]
        by_id = list(map(tokenizer.id_to_token, range(tokenizer.get_vocab_size())))
        listed = [by_id[first : first + len(lines)] for first in range(5)]
        assert as_listed in listed or as_in_fairseq == listed[4]
        assert sorted(tokenizer.get_vocab().values()) == list(range(tokenizer.get_vocab_size()))


KEYS = st.sampled_from(
    [
        *("name", "seed", "output", "task", "task.type", "task.labels", "task.verbalizer", "data"),
        *("data.train", "data.valid", "data.train.encoding", "tokenizer", "model.pretrained"),
        *("model.config", "train.betas", "train.keep_steps", "cluster.workers", "tracking.uri"),
        *("branch", "branch.step", "sweep", "sweep.seed", "sweep.task", "sweep.data.train.text"),
        *("stages", "stages.a", "stages.a.sweep", "stages.a.name", "rank_by", "", ".", "a..b"),
    ]
)
ATOMS = st.sampled_from(
    [
        *("a", "1", "-1", "1e999", ".nan", "null", "true", "''", "2024-01-01", "!!binary YQ=="),
        *("!!set {a}", "!!int x", "*x", "&x [*x]", "~u/", '"\\0"', "x" * 300, "s3:/", "ftp://a"),
        *("name", "path", "train", "type", "prompt", "seed", "run", "step", "format", "synthetic"),
    ]
)
YAML = st.recursive(
    ATOMS,
    lambda inner: (
        st.lists(inner, max_size=2).map(lambda items: f"[{', '.join(items)}]")
        | st.lists(st.tuples(inner, inner), max_size=2).map(
            lambda pairs: "{" + ", ".join(f"? {key} : {value}" for key, value in pairs) + "}"
        )
    ),
    max_leaves=5,
)


@thorough
@given(st.lists(st.tuples(KEYS, YAML).map("=".join), min_size=1, max_size=2), st.booleans())
@example(["data.train=~u/"], False)
@example(["sweep=a", "sweep.seed=a"], False)
@example(["sweep.seed=[{? 2024-01-01 : a}]"], False)
def test_overrides_give_a_job_that_can_be_stored_or_a_short_message(
    make_job, overrides, has_stages
):
    job = make_job("fuzzed") | {"data": {"train": {"path": "a.txt"}}}
    try:
        loaded = load(job | ({"stages": [{"name": "a"}]} if has_stages else {}), overrides)
    except InputError as error:
        assert len(str(error)) < 1500
    else:
        for one in (
            [outline.job for outline in loaded.outlines] if isinstance(loaded, Study) else [loaded]
        ):
            assert load(parse_yaml(to_yaml(one), "stored")).name == one.name
