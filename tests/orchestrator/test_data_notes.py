"""What the commands say of how they read their data."""

import json

import pytest

import orchestrator
from orchestrator.inference import predict
from orchestrator.job import check_job, prepare_job, run_job
from orchestrator.job_file import load_job
from pipelines.errors import InputError
from tests.support import ROOT, lines_of, shared, texts, write_lines


@pytest.fixture
def said(capsys):
    def said(command, job, *overrides):
        capsys.readouterr()
        command(load_job(job, overrides))
        return capsys.readouterr().err

    return said


@pytest.fixture(scope="module")
def classifier_run(make_classifier, output):
    orchestrator.run(make_classifier("for-notes"), {"train.steps": 1})
    return output / "for-notes"


@pytest.fixture
def code(tmp_path):
    names = ["__init__.py", "a.py", "_internal/b.py", "_internal/c.py", "__pycache__/a.pyc", ".env"]
    for name in names:
        write_lines(tmp_path / "code" / name, [f"the value of {name}"])
    return tmp_path / "code"


@pytest.mark.parametrize("command", [check_job, prepare_job, run_job])
def test_files_that_are_passed_over_are_counted_and_named(said, job, code, command):
    message = said(command, job, f"data.train={{path: {code}, format: documents}}")
    names = "__init__.py, __pycache__/ (a.pyc), _internal/ (b.py, c.py), .env"
    assert f"passed over 5 files in {code}: {names}." in message
    assert "add underscored: true" in message


@pytest.mark.parametrize("pattern", ["", "**", "**/*.py"])
def test_underscored_names_are_read_on_request(code, pattern):
    assert texts(code / pattern, format="documents") == ["the value of a.py"]
    read = texts(code / pattern, format="documents", underscored=True)
    names = ["__init__.py", "_internal/b.py", "_internal/c.py", "a.py"]
    assert read == [f"the value of {name}" for name in names]


def test_hard_wrapped_text_is_pointed_out_and_init_reads_its_paragraphs(
    said, job, samestep, tmp_path
):
    books = shared("gutenberg")
    assert "format: paragraphs" in said(check_job, job, f"data.train={books}")
    for format in ("text", "paragraphs"):
        assert not said(check_job, job, f"data.train={{path: {books}, format: {format}}}")
    assert not said(check_job, job, f"data.train={ROOT}/pipelines/c*.py")
    samestep("init", "masked_lm", books, "--to", tmp_path / "books.yaml")
    assert load_job(tmp_path / "books.yaml").data.train[0].format == "paragraphs"


@pytest.mark.parametrize("command", [check_job, prepare_job])
def test_validation_records_that_are_trained_on_are_counted(said, job, tmp_path, command):
    copied = [line.upper() for line in lines_of(job["data"]["train"])[:3]]
    rows = [json.dumps({"text": text}) for text in ["the new text", *copied]]
    message = said(command, job, f"data.valid={write_lines(tmp_path / 'b.jsonl', rows)}")
    assert "3 of 4 records, with " in message
    assert "line 2 of b.jsonl is in data.train too" in message


@pytest.mark.parametrize(
    ("lines", "count", "message"),
    [
        (["<<<WOW>>> a", "b", "c"], 3, "each line is read as text"),
        (["<<<good>>> a", "b", "<<<bad>>> c"], 2, "read as tagged records"),
    ],
)
def test_predict_takes_only_labels_for_tags(
    classifier_run, tmp_path, capsys, lines, count, message
):
    assert len(list(predict(classifier_run, str(write_lines(tmp_path / "a.txt", lines))))) == count
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(("format", "count"), [("text", 2), ("tagged", 1)])
def test_standard_input_may_be_given_a_format(classifier_run, samestep, format, count):
    source = f"{{path: -, format: {format}}}"
    printed = samestep("predict", classifier_run, source, stdin=b"<<<good>>> a\nb\n")
    assert len(printed.splitlines()) == count


@pytest.mark.parametrize("name", ["a.tsv", "a.csv"])
def test_predict_joins_no_lines_in_silence(classifier_run, tmp_path, capsys, name):
    path = write_lines(tmp_path / name, ["text", '"opens', "between", 'closes"', "last"])
    if name == "a.tsv":
        with pytest.raises(InputError, match="quotes: true}, or quotes: false"):
            list(predict(classifier_run, str(path)))
    else:
        assert len(list(predict(classifier_run, str(path)))) == 2
        assert "row 2: quotes join several lines" in capsys.readouterr().err
    for quotes, count in (("false", 4), ("true", 2)):
        assert len(list(predict(classifier_run, f"{{path: {path}, quotes: {quotes}}}"))) == count
