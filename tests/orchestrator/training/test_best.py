import pytest

import orchestrator
from orchestrator.inference import evaluate_run
from orchestrator.run_folder import RunFolder
from orchestrator.training.best import watched_metric
from pipelines.errors import InputError
from tests.support import (
    assert_same_weights,
    folder_of,
    mlflow_client,
    run_until,
    steps_of,
    task_of,
)

# The model soon learns its few examples by heart, and its validation loss then rises.
OVERFITS = {
    "steps": 400,
    "lr": 3e-3,
    "warmup_steps": 5,
    "evaluate_every": 10,
    "checkpoint_every": 7,
    "keep_checkpoints": 1,
    "patience": 4,
}


def test_the_best_model_is_exported_and_a_resumed_run_stops_where_a_calm_one_does(
    classifier, output
):
    classifier["train"] = OVERFITS
    summary = orchestrator.run(calm := classifier | {"name": "calm-best"})
    history = mlflow_client(output).get_metric_history(summary["mlflow_run_id"], "valid/loss")
    best = min(history, key=lambda point: point.value)
    assert (summary["best_step"], summary["steps"]) == (best.step, best.step + 40)
    assert (summary["status"], summary["out_of_patience"]) == ("finished", True)
    assert summary["metrics"]["valid/loss"] == best.value
    assert evaluate_run(folder_of(calm), None)["valid/loss"] == pytest.approx(best.value)
    assert RunFolder(folder_of(calm)).checkpoints.steps() == [best.step, best.step + 40]
    assert orchestrator.run(calm) == summary

    run_until(best.step + 29, classifier)
    resumed = orchestrator.run(classifier)
    assert (resumed["best_step"], resumed["steps"]) == (summary["best_step"], summary["steps"])
    assert_same_weights(folder_of(classifier), folder_of(calm))

    (folder_of(classifier) / "summary.json").unlink()  # as if it had been killed while exporting
    assert orchestrator.run(classifier)["steps"] == summary["steps"]
    assert_same_weights(folder_of(classifier), folder_of(calm))
    with pytest.raises(InputError, match=r"train\.evaluate_every: it is 5"):
        orchestrator.run(classifier, ["train.evaluate_every=5"])


def test_without_patience_a_run_goes_to_its_end_and_keeps_its_highest_accuracy(classifier, output):
    classifier["train"] = {"steps": 100, "evaluate_every": 10, "keep_best": "accuracy"}
    summary = orchestrator.run(classifier)
    history = mlflow_client(output).get_metric_history(summary["mlflow_run_id"], "valid/accuracy")
    best = max(history, key=lambda point: point.value)
    assert (summary["steps"], summary["best_step"]) == (100, best.step)
    assert evaluate_run(folder_of(classifier), None)["valid/accuracy"] == best.value


def test_the_curves_reach_the_step_at_which_patience_ran_out(classifier):
    summary = orchestrator.run(
        classifier, {"train": OVERFITS | {"evaluate_every": 1, "patience": 1}}
    )
    results = [result for _, result in steps_of(folder_of(classifier))]
    assert 1 < len(results) == summary["steps"] < 10
    assert summary["metrics"]["train/tokens"] == sum(result["tokens"] for result in results)


def test_a_metric_is_named_in_short_where_that_is_clear(classifier, reviews):
    named = f"data.valid={{a: {reviews}/valid.csv, b: {reviews}/train.csv}}"
    assert watched_metric(task_of(classifier, "train.keep_best=Macro_F1")) == "valid/macro_f1"
    assert watched_metric(task_of(classifier, named, "train.keep_best=b/loss")) == "valid/b/loss"
    for overrides, message in [
        ([named, "train.keep_best=loss"], "name one of valid/a/loss, valid/b/loss"),
        (["train.keep_best=acuracy"], "Did you mean valid/accuracy"),
        (["data.valid=null", "train.patience=2"], "train.patience: it needs validation data"),
    ]:
        with pytest.raises(InputError, match=message):
            watched_metric(task_of(classifier, *overrides))
