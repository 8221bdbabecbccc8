"""A run's `run.json`: all that it must remember, and that nobody is meant to edit."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from orchestrator.job_file import Tree
from pipelines.order import Bookmark

FORMAT = 2


@dataclass(frozen=True)
class Record:
    id: str  # by which MLflow knows the run
    first_steps: int  # as planned when training began; the default warm-up stays with these
    inputs: Mapping[str, str]  # by the job's key, a digest of what that input held
    columns: Mapping[str, str]  # as found in the training data; other data is read alike
    order: Bookmark  # by which a branch finds the run's place in the data
    job: Tree  # with every default written out; job.yaml is a copy of it
    birth: str = ""  # its first id, which a copy keeps; by it a study knows what a run came from
    defaults: Sequence[str] = ()  # the dotted keys that the job left unset when the run began
    revision: str | None = None  # `model.revision` as it was given, which may be a branch or tag
    copies: Mapping[str, Sequence[str]] = field(default_factory=dict)  # by key, files in inputs/
    place: str = ""  # where the folder lay when it last ran
    former_place: str = ""  # where it was moved from
    saved_step: int = 0  # of the checkpoint that it committed last, which may be missing now
    model: Mapping[str, str] = field(default_factory=dict)  # a digest of each exported file
    exported_steps: int | None = None  # the length of the run when it exported those
    format: int = FORMAT  # as stored, until the run goes on
