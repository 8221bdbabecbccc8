import json

import pytest
import transformers
from sklearn import metrics

import orchestrator
from orchestrator.inference import evaluate_run, predict
from orchestrator.job_file import read_mapping
from pipelines.errors import InputError
from tests.support import (
    ROOT,
    assert_same_weights,
    folder_of,
    labelled,
    mlflow_client,
    run_until,
    scikit_scores,
    task_of,
    write_csv,
    write_lines,
)

LABELS = ["$so_so$", "bad", "good"]


@pytest.fixture(scope="module")
def trained(make_classifier):
    job = make_classifier("trained-classifier")
    return folder_of(job), orchestrator.run(
        job, ["train.steps=90", "model.architecture=modernbert"]
    )


def test_it_learns_from_a_sorted_file_and_predict_gives_scikit_learn_the_same_metrics(
    trained, reviews
):
    run, summary = trained
    true = [label for _, label in labelled(reviews / "valid.csv")]
    predicted = [result["label"] for result in predict(run, str(reviews / "valid.csv"))]
    expected = scikit_scores(true, predicted, "valid/")
    assert 0.7 < expected["valid/accuracy"] < 1
    for measured in (summary["metrics"], evaluate_run(run, None)):
        assert {name: measured[name] for name in expected} == pytest.approx(expected)


def test_mlflow_has_the_confusion_matrix(trained, output, tmp_path):
    summary = trained[1]
    mlflow_client(output).download_artifacts(summary["mlflow_run_id"], "valid", tmp_path)
    assert (tmp_path / "valid" / "confusion_matrix.png").read_bytes().startswith(b"\x89PNG")
    cells = json.loads((tmp_path / "valid" / "confusion_matrix.json").read_text())["cells"]
    right = sum(cell["count"] for cell in cells if cell["true"] == cell["predicted"])
    assert right / 93 == summary["metrics"]["valid/accuracy"]


def assert_stock_pipeline_agrees(run, inputs, results):
    stock = transformers.pipeline("text-classification", str(run / "model"), device="cpu")
    for ours, theirs in zip(results, stock(inputs, top_k=None, truncation=True), strict=True):
        assert ours["label"] == theirs[0]["label"]
        assert ours["scores"] == pytest.approx({t["label"]: t["score"] for t in theirs}, abs=1e-5)


def test_predict_takes_plain_lines_and_tables_without_labels(trained, samestep, tmp_path):
    run, lines = trained[0], ["1 short", "", "0 a rather longer line than that", "2 [SEP]"]
    printed = samestep("predict", run, "-", stdin="\n".join(lines).encode())
    results = list(map(json.loads, printed.splitlines()))
    assert results[1] == {"label": None, "scores": {}}
    assert_stock_pipeline_agrees(run, lines[0:3:2], results[0:3:2])
    table = write_csv(tmp_path / "new.csv", [("id", "text"), *enumerate(lines)])
    assert list(predict(run, str(table))) == results


@pytest.mark.parametrize("overflow", ["keep_start", "keep_end", "cyclic"])
def test_the_stock_pipeline_cuts_a_long_text_as_predict_does(classifier, prose, tmp_path, overflow):
    orchestrator.run(classifier, {"data.overflow": overflow, "model.architecture": "modernbert"})
    run, long = folder_of(classifier), " ".join(prose[:20])
    results = predict(run, str(write_lines(tmp_path / "a.txt", [long])))
    assert_stock_pipeline_agrees(run, [long], results)


@pytest.mark.parametrize("architecture", ["bert", "modernbert"])
def test_a_pairs_columns_carry_over_and_the_stock_pipeline_agrees(
    classifier, tmp_path, architecture
):
    rows = [("a b c", "d e", 0), ("f", "g h i", 1)]
    table = write_csv(tmp_path / "a.csv", [("premise", "hypothesis", "gold"), *rows])
    other = write_csv(tmp_path / "b.csv", [("gold", "hypothesis", "premise"), rows[1][::-1]])
    source = {"path": table, "text": ["premise", "hypothesis"], "label": "gold"}
    changes = {"data.train": source, "data.valid": other, "model.architecture": architecture}
    orchestrator.run(classifier, changes)
    run = folder_of(classifier)
    inputs = [{"text": premise, "text_pair": hypothesis} for premise, hypothesis, _ in rows]
    assert_stock_pipeline_agrees(run, inputs, predict(run, str(table)))
    assert_stock_pipeline_agrees(run, inputs[1:], predict(run, str(other)))
    with pytest.raises(InputError, match="the training data holds pairs"):
        evaluate_run(run, f"{{path: {table}, text: premise}}")
    with pytest.raises(InputError, match="one text a record, but the task reads premise, hypo"):
        list(predict(run, str(write_lines(tmp_path / "lines.txt", ["a"]))))


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("task.labels=[good, bad]", r'train.csv, row 302: the label "\$so_so\$" is not one of'),
        ("task.labels=[0, '0']", 'task.labels: the label "0" is there twice'),
        ("data.overflow=split", "has no split. Choose from keep_start"),
        ("data.max_length=2", "no room for text"),
        ("model.config.num_labels=3", "comes from the task's labels"),
        ("data.valid={path: a.csv, text: [a, b, c]}", "or two for a pair"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_written(classifier, override, message):
    with pytest.raises(InputError, match=message):
        orchestrator.run(classifier, [override])
    assert not folder_of(classifier).exists()


def test_a_validation_label_that_training_lacks_is_refused(classifier, tmp_path):
    valid = write_lines(tmp_path / "dev.csv", ["text,label", '"two\nlines",good', "b,grand"])
    with pytest.raises(InputError, match=r'dev\.csv, row 3: the label "grand" is not one of'):
        orchestrator.run(classifier, {"data.valid": valid})


def test_named_sets_have_their_own_metrics(classifier, reviews, output):
    sets = {"held_out": reviews / "valid.csv", "seen": [{"path": str(reviews / "train.csv")}]}
    summary = orchestrator.run(classifier, {"data.valid": sets})
    run, measured = folder_of(classifier), summary["metrics"]
    assert [data["records"] for data in summary["data"].values()] == [450, 93, 450]
    assert evaluate_run(run, None) == pytest.approx(
        {name: value for name, value in measured.items() if name.startswith("valid/")}
    )
    seen = evaluate_run(run, str(reviews / "train.csv"))["valid/loss"]
    assert seen == pytest.approx(measured["valid/seen/loss"]) != measured["valid/held_out/loss"]
    tracked = mlflow_client(output).get_run(summary["mlflow_run_id"]).data.metrics
    assert tracked.items() >= measured.items()
    assert orchestrator.run(run / "job.yaml") == summary


@pytest.mark.parametrize("labels", [LABELS, LABELS[::-1]])
def test_a_trained_head_keeps_its_meaning_under_another_order(trained, classifier, labels):
    classifier |= {"model": {"pretrained": trained[0]}, "tokenizer": None}
    summary = orchestrator.run(classifier, {"task.labels": labels, "train.steps": 0})
    assert summary["metrics"]["valid/loss"] == pytest.approx(trained[1]["metrics"]["valid/loss"])


def test_other_labels_get_a_fresh_head_and_a_masked_model_gets_one_too(
    trained, classifier, make_job, capsys
):
    orchestrator.run(masked := make_job("for-a-classifier"))
    for number, start in enumerate((trained[0], folder_of(masked))):
        job = classifier | {"name": f"headed-{number}", "model": {"pretrained": start}}
        orchestrator.run(job, {"task.labels": [*LABELS, 7], "tokenizer": None})
        assert "start fresh" in capsys.readouterr().err
        config = transformers.AutoConfig.from_pretrained(folder_of(job) / "model")
        assert list(config.id2label.values()) == [*LABELS, "7"]


def test_the_albert_job_resumes_bit_for_bit_and_evaluates_without_windows_or_noise(
    classifier, reviews, stock_tokenizer, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    data, vocabulary = tmp_path / "data" / "clients", stock_tokenizer.get_vocab()
    write_lines(data / "vocab.txt", sorted(vocabulary, key=vocabulary.get))
    for split in ("train", "valid"):
        lines = [f"<<<{label}>>>{text}" for text, label in labelled(reviews / f"{split}.csv")]
        for client in range(3):
            write_lines(data / split / f"{client}.txt", lines[client::3])
    small = {key: classifier[key] for key in ("name", "output", "cluster")}
    job = read_mapping(ROOT / "jobs" / "albert-clients.yaml") | small
    job["train"], job["data"]["max_length"] = {"steps": 36, "checkpoint_every": 32}, 8
    job["model"]["config"] |= {"hidden_size": 24, "intermediate_size": 48}

    summary = orchestrator.run(calm := job | {"name": "calm-albert"})
    run_until(35, job)
    orchestrator.run(job)
    assert_same_weights(folder_of(job), folder_of(calm))
    assert summary["data"]["train"]["examples"] == 450
    assert summary["data"]["train"]["truncated_rate"] > 0.5

    clean = task_of(job, "name=unused", "data.overflow=keep_start", "task.noise=0")
    assert task_of(job).recipe(training=False) == clean.recipe(training=True)
    true = [label for _, label in labelled(data / "valid")]
    predicted = [result["label"] for result in predict(folder_of(job), str(data / "valid"))]
    assert metrics.accuracy_score(true, predicted) == summary["metrics"]["valid/accuracy"]
