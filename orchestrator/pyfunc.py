"""What `mlflow.pyfunc.load_model` makes of an exported model."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from orchestrator.inputs import make_task
from orchestrator.job_file import read_mapping, validated
from orchestrator.model_files import FLAVOR, FORMAT, MANIFEST
from orchestrator.spec import Job
from orchestrator.terminal import quiet_libraries
from orchestrator.tokenizer import open_tokenizer
from orchestrator.training.ranks import Ranks
from orchestrator.user_task import require_task_file
from pipelines.errors import InputError
from pipelines.sources.columns import Wanted
from pipelines.sources.records import File, to_records

# How a model predicts whose manifest lacks the key.
_UNWRITTEN_IN_TASK = {"open_every_piece": False, "subword_marks": "none"}
_UNWRITTEN_IN_SOURCE = {"special_tokens": "none"}


class Predictor:
    def __init__(self, folder: Path) -> None:
        quiet_libraries()
        stored = read_mapping(manifest := folder / MANIFEST)["flavors"][FLAVOR]
        if stored["format"] > FORMAT:
            raise InputError(f"{manifest} has format {stored['format']}. Upgrade Samestep.")
        require_task_file(stored["job"]["task"].get("file"), manifest)
        job = _job_of(stored["job"], folder)
        self._task = make_task(job, open_tokenizer(str(folder)))
        self._model = self._task.load(Ranks.current().device).eval()
        self._columns: Mapping[str, str] = stored["columns"]

    @torch.no_grad()
    def predict(self, frame: Any) -> list[dict[str, Any]]:
        """For each row of a pandas frame, what `samestep predict` prints."""
        columns: Mapping[str, Any] = self._columns
        if len(columns) == 1:  # MLflow has kept the first column, whatever that is.
            (field,), (given,) = columns, frame.columns
            known = Wanted({field: None}, columns).recognize([str(given)])
            if isinstance(given, str) and field not in known:
                raise InputError(f'The first column is "{given}". Give "{columns[field]}" first.')
            columns = {field: given}
        cells = (frame[name].fillna("").tolist() for name in columns.values())
        file = File(Path("the input"), "the input", "frame", self._columns)
        chunks = to_records(file, enumerate(zip(*cells, strict=True), start=1), "row {}".format)
        return [result for records in chunks for result in self._task.predict(self._model, records)]


def _job_of(stored: dict[str, Any], folder: Path) -> Job:
    data = stored["data"] | {"train": _UNWRITTEN_IN_SOURCE | stored["data"]["train"]}
    plain = stored | {"data": data, "model": {"pretrained": str(folder)}}
    job = validated(plain, str(folder / MANIFEST))
    unwritten = job.task.known_keys().keys() - stored["task"].keys()
    earlier = {key: value for key, value in _UNWRITTEN_IN_TASK.items() if key in unwritten}
    return job.model_copy(update={"task": job.task.model_copy(update=earlier)})


def _load_pyfunc(path: str) -> Predictor:
    return Predictor(Path(path).absolute())
