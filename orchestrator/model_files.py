"""What Samestep adds to an exported model: a card, and the file that makes it an MLflow model."""

import json
import platform
from collections.abc import Mapping
from pathlib import PurePosixPath
from typing import Any, get_args

from orchestrator.markdown import code, table
from orchestrator.plan import Plan
from orchestrator.run_page import summary_of
from orchestrator.spec import Job
from orchestrator.yaml_text import dump_yaml
from pipelines.places import Place
from pipelines.sources.columns import PAIR, TEXT
from pipelines.special_tokens import widest
from pipelines.storage import write_text

FORMAT = 1
MANIFEST, FLAVOR = "MLmodel", "samestep"


def write_model_files(
    folder: Place, plan: Plan, columns: Mapping[str, str], step: int, metrics: Mapping[str, float]
) -> None:
    """`columns` are the training data's; `step` and `metrics` are the exported model's."""
    write_text(folder / "README.md", _card(plan, step, metrics))
    write_text(folder / MANIFEST, dump_yaml(_manifest(plan, columns)))


def _card(plan: Plan, step: int, metrics: Mapping[str, float]) -> str:
    """A model is passed on, so this holds no path."""
    job = plan.task.job
    origin = str(job.branch.run if job.branch else job.model.pretrained).removesuffix("/model")
    origin = PurePosixPath(origin).name if origin.startswith(("/", "s3://")) else origin
    sets = [
        [
            code(split),
            f"{one['examples']:,}",
            f"{one['tokens']:,}",
            code(plan.corpora[split].digest),
        ]
        for split, one in plan.statistics.items()
    ]
    scores = [[code(name), f"{value:.4f}"] for name, value in metrics.items()]
    parts = [
        "---\nlibrary_name: transformers\ntags: [samestep]\n---",
        f"# {code(job.name)}",
        f"Trained with Samestep: {summary_of(job, code(origin))} These are the weights of step "
        f"{step:,}. The seed was {job.seed}, and {job.train.optimizer} had a peak rate of "
        f"{job.train.lr:g}. Examples had up to {job.data.max_length:,} tokens.",
        table(["data", "examples", "tokens", "digest"], sets),
        *([table(["metric", "value"], scores)] if scores else []),
        "Where Samestep is installed, `mlflow.pyfunc.load_model` opens this folder, and predicts "
        "what `samestep predict` does. The licence of the data, and of any weights that it started "
        "from, may bind it.",
    ]
    return "\n\n".join(parts) + "\n"


def _manifest(plan: Plan, columns: Mapping[str, str]) -> dict[str, Any]:
    """It names no environment: MLflow would have pip fetch whatever bears Samestep's name."""
    job = plan.task.job
    asked = {field: columns[field] for field in job.task.questions(job.data.train[0])}
    # MLflow takes a plain list of texts only for a column with no name.
    inputs = [{"type": "string"} | ({"name": n} if len(asked) > 1 else {}) for n in asked.values()]
    outputs = [{"name": name} | _type(shape) for name, shape in plan.task.prediction.items()]
    loader = {"loader_module": "orchestrator.pyfunc", "python_version": platform.python_version()}
    return {
        "flavors": {
            "python_function": loader,
            FLAVOR: {"format": FORMAT, "job": _enough_to_predict(job, asked), "columns": asked},
        },
        "signature": {"inputs": _schema(inputs), "outputs": _schema(outputs), "params": None},
    }


def _enough_to_predict(job: Job, columns: Mapping[str, str]) -> dict[str, Any]:
    plain = job.to_plain()
    pair = {"text": [columns[TEXT], columns[PAIR]]} if PAIR in columns else {}
    data = {key: plain["data"][key] for key in ("max_length", "overflow")}
    special_tokens = widest(source.special_tokens for source in job.data.train)
    data["train"] = {"path": "input", "special_tokens": special_tokens} | pair
    return {"name": "model", "task": plain["task"], "data": data, "batch": plain["batch"]}


def _schema(columns: list[dict[str, Any]]) -> str | None:
    return json.dumps([column | {"required": True} for column in columns]) if columns else None


def _type(shape: Any) -> dict[str, Any]:
    """MLflow's, for a part of `Task.prediction`."""
    if isinstance(shape, list):
        return {"type": "array", "items": _type(shape[0])}
    if isinstance(shape, dict):
        inner = {key: _type(value) | {"required": True} for key, value in shape.items()}
        return {"type": "object", "properties": inner}
    if mapped := get_args(shape):
        return {"type": "map", "values": _type(mapped[1])}
    return {"type": {str: "string", float: "double", int: "long", bool: "boolean"}[shape]}
