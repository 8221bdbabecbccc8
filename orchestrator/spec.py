"""A job's spec: every key, its default and its range."""

import re
from collections.abc import Mapping
from itertools import chain
from pathlib import Path
from typing import Annotated, Any, Literal, Self, cast

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Discriminator,
    Field,
    PlainSerializer,
    PlainValidator,
    PrivateAttr,
    SerializeAsAny,
    Tag,
    field_serializer,
    field_validator,
    model_validator,
)

from orchestrator.tasks import find_task, task_types
from orchestrator.training.options import Training
from pipelines.errors import InputError, hide_passwords, suggest
from pipelines.local_copies import on_disk
from pipelines.overflow import Overflow
from pipelines.places import Place, place
from pipelines.recipes import TaskOptions
from pipelines.remote import S3Path
from pipelines.section import Section, bad_key
from pipelines.sources.source import Source, Sources, Synthetic, names_of
from pipelines.tokenizer_training import TrainedTokenizer

DATABASE, ARTIFACTS = "mlflow.db", "mlartifacts"
NAMES_A_FOLDER = "it names a folder: up to 80 characters, no slash, no leading dot."
_FOLDER_NAME = r"[^./\\\x00-\x1f][^/\\\x00-\x1f]{0,79}"
_TRACKING_SCHEME = r"https?://|(sqlite|postgresql|mysql|mssql)(\+\w+)?://|databricks|azureml:|arn:"
_MAX_STEP_TOKENS, _MAX_WORKERS = 1 << 28, 1 << 14


def _folder(given: Any) -> Place:
    if not isinstance(given, str | Place):
        raise ValueError(f"give a folder's path, not {given!r}. A number needs quotes.")
    return place(given)


def is_hub_name(location: str) -> bool:
    return bool(re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", location))


def located(name: str) -> str:
    """A file or folder's absolute path or S3 URI, or else a hub name as it is."""
    if isinstance(path := place(name), S3Path):
        return str(path)
    if (path / "run.json").is_file():
        return str(path / "model")
    is_path = path.exists() or path.suffix.lower() in (".txt", ".json") or not is_hub_name(name)
    return str(path) if is_path else name


def readable(location: str, key: str) -> str:
    """A `Location` as transformers can open it: what is on S3 is downloaded first."""
    if not location.startswith("s3://"):
        return location
    path = place(location)
    try:
        return str(on_disk(path / "model" if (path / "run.json").exists() else path))
    except FileNotFoundError as error:
        raise InputError(f"{key}: {error}") from None


def is_share(given: Any) -> bool:
    return isinstance(given, int | float) or bool(re.fullmatch(r"0?\.\d+", str(given)))


def _kind_of_validation(given: Any) -> str:
    if isinstance(given, dict) and given and not given.keys() & Source.model_fields.keys():
        return "<named>"
    return "<share>" if is_share(given) else "<sources>"


def _check_names(given: dict[Any, Any]) -> dict[str, Any]:
    for name in given:
        if not re.fullmatch(r"\w[\w-]{0,39}", str(name)):
            raise ValueError(f"{name!r} cannot name a set. Use up to 40 letters, digits, _ and -.")
    return {str(name): sources for name, sources in given.items()}


Folder = Annotated[Place, PlainValidator(_folder, str), PlainSerializer(str, when_used="json")]
Location = Annotated[str, Field(min_length=1), AfterValidator(located)]
# A tag in angle brackets picks one side of a union, and is left out of messages.
Validation = Annotated[
    Annotated[float, Field(gt=0, lt=1), Tag("<share>")]
    | Annotated[Sources, Tag("<sources>")]
    | Annotated[dict[str, Sources], BeforeValidator(_check_names), Tag("<named>")],
    Discriminator(_kind_of_validation),
]
OneTokenizer = Annotated[
    Annotated[Location, Tag("<stored>")] | Annotated[TrainedTokenizer, Tag("<trained>")],
    Discriminator(lambda v: "<trained>" if isinstance(v, dict | TrainedTokenizer) else "<stored>"),
]


class TwoTokenizers(Section):
    source: OneTokenizer
    """In translation, the source's own."""
    target: OneTokenizer
    """And the target's."""


def _number_of_tokenizers(given: Any) -> str:
    names_sides = isinstance(given, dict) and given.keys() & TwoTokenizers.model_fields.keys()
    return "<two>" if names_sides or isinstance(given, TwoTokenizers) else "<one>"


TokenizerSpec = Annotated[
    Annotated[OneTokenizer, Tag("<one>")] | Annotated[TwoTokenizers, Tag("<two>")],
    Discriminator(_number_of_tokenizers),
]


class Data(Section):
    train: Sources
    """A [source](data.md#sources), or a list of them."""
    valid: Validation | None = None
    """Sources; a share of `data.train` such as `0.01`; or [named sets](data.md#validation-data),
    `{NAME: sources, ...}`."""
    max_length: int = Field(128, ge=1, le=1 << 20)
    """Tokens in an example, special ones included. In translation, on each side."""
    overflow: Overflow | None = None
    """For a longer record. By default `split`; with labels, `keep_start`; in translation, `skip`.
    Every task has `keep_start`, all but translation `keep_end`, and the encoders' tasks
    [`cyclic`](classification.md#texts-and-pairs)."""
    split_by: Literal["normalized", "exact"] = "normalized"
    """Which records count as copies, and so fall on the same side when `data.valid` is a share.
    `normalized` ignores letter case and spacing."""
    rotate: bool = False
    """Whether the sources of `data.train` [take turns](data.md#rotation), one an epoch."""
    cache: Folder | None = None
    """The [token cache](data.md#the-token-cache). By default `.cache` in `output`."""

    @model_validator(mode="after")
    def _mixes_one_way(self) -> Self:
        if 0 < len(self.weights) < len(self.train):
            raise bad_key(
                "train", "only some of its sources have a weight. Give each one, or none."
            )
        if self.weights and self.rotate:
            raise bad_key(
                "rotate", "sources with a weight are mixed, and take no turns. Choose one."
            )
        if self.rotate and len(self.train) < 2:
            raise bad_key("rotate", "list each shard as a source of its own in data.train.")
        held_out = () if isinstance(self.valid, float) else chain(*self.validation.values())
        if any(source.weight for source in held_out):
            raise bad_key("valid", "it is read whole, so it takes no weight. Remove that key.")
        return self

    @property
    def source_names(self) -> list[str]:
        return names_of(self.train)

    @property
    def weights(self) -> list[float]:
        return [source.weight for source in self.train if source.weight]

    @property
    def sources(self) -> list[Source]:
        return list(chain(self.train, *self.validation.values()))

    @property
    def synthetic(self) -> Synthetic | None:
        return next((source for source in self.sources if isinstance(source, Synthetic)), None)

    @property
    def validation(self) -> dict[str, tuple[Source, ...]]:
        """The sources of each validation set, by the name that its metrics start with."""
        if isinstance(self.valid, dict):
            return {f"valid/{name}": sources for name, sources in self.valid.items()}
        if isinstance(self.valid, float):
            return {"valid": self.train}
        return {"valid": self.valid} if self.valid else {}


class Model(Section):
    architecture: Annotated[str, AfterValidator(str.lower)] | None = None
    """A `transformers` model type, such as `modernbert`, or [`lstm`](translation.md#the-lstm), with
    fresh weights."""
    pretrained: Location | None = None
    """Or a hub name, a model's folder, a finished run's folder, or an earlier
    [stage](studies.md)."""
    revision: str | None = Field(None, min_length=1)
    """A commit, branch or tag of the hub model in `model.pretrained`. Default: its newest commit. A
    run pins the commit that it starts from."""
    config: dict[str, Any] = Field(default_factory=dict)
    """[Keys](models.md#config-keys) of its `transformers` config. Vocabulary size and special ids
    come from the tokenizer. A pretrained model keeps its shapes."""

    _copy_at: str | None = PrivateAttr(None)

    @property
    def copy_at(self) -> str | None:
        """Where the run has its own copy of the config and the tokenizer, beside a checkpoint."""
        return self._copy_at

    @model_validator(mode="after")
    def _has_one_origin(self) -> Self:
        if (self.architecture is None) == (self.pretrained is None):
            raise bad_key("architecture", "give either this key or model.pretrained.")
        if self.revision and not is_hub_name(self.pretrained or ""):
            raise bad_key("revision", "only a model on the hub has one. Remove the key.")
        return self


class BatchSize(Section):
    tokens: int | None = Field(None, ge=1, le=_MAX_STEP_TOKENS)
    """Tokens in a step, over all workers, give or take one example. By default 4096, or the longest
    example."""
    examples: int | None = Field(None, ge=1, le=1 << 20)
    """Or examples in a step."""
    micro_tokens: int | None = Field(None, ge=1)
    """The most tokens in one forward pass. Default: as many as [fit a GPU](training.md#memory), and
    on a CPU 8192 or the longest example."""

    @model_validator(mode="after")
    def _has_one_unit(self) -> Self:
        if self.tokens and self.examples:
            raise bad_key("examples", "give either this key or batch.tokens.")
        return self


class ClusterOptions(Section):
    workers: int | tuple[int, int] | None = None
    """A number, or an elastic [`[least, most]`](ray.md#workers). By default one for each GPU, or 1.
    0 runs everything in the calling process, for a debugger."""
    threads: int | None = Field(None, ge=1, le=1024)
    """Of each of Ray's workers. By default a machine's workers divide its cores."""
    sharding: Literal["ddp", "fsdp"] = "ddp"
    """Every worker holds the whole model; or with [`fsdp`](training.md#memory) a share of it."""
    retries: int = Field(3, ge=0)
    """How often in a row [failed workers](faults.md#what-is-retried) or a data task are
    replaced."""
    wait: int = Field(900, ge=0)
    """Seconds to [wait](ray.md#waiting-and-autoscaling) for the least workers."""
    timeout: int = Field(1800, ge=1, le=10**7)
    """Seconds without progress after which the workers count as hung."""

    @field_validator("workers", mode="before")
    @classmethod
    def _number_or_range(cls, given: Any) -> Any:
        is_range = isinstance(given, list | tuple)
        numbers = list(given) if is_range else [given, given]
        are_whole = len(numbers) == 2 and all(re.fullmatch(r"[0-9]+", str(n)) for n in numbers)
        if not (are_whole and is_range <= int(numbers[0]) <= int(numbers[1]) <= _MAX_WORKERS):
            raise ValueError(
                f"give a number from 0 to {_MAX_WORKERS:,}, or a range that starts at 1 or more, "
                f"as in [2, 8], not {given}."
            )
        return given


class Tracking(Section):
    uri: str | None = Field(None, min_length=1, repr=False)
    """An MLflow server or database. By default `MLFLOW_TRACKING_URI`, or else SQLite in
    `output/mlflow.db`."""
    experiment: str = Field("samestep", min_length=1, max_length=256)
    """MLflow's name for a group of runs."""
    register_as: str | None = Field(None, alias="register", pattern=r"^\w[\w .-]{0,199}$")
    """A name in MLflow's [model registry](mlflow.md#models), of which the exported model becomes a
    version."""
    log_model: bool = True
    """Whether MLflow gets a copy of the exported model. The run's folder always has it."""

    @field_validator("uri")
    @classmethod
    def _has_a_scheme(cls, uri: str) -> str:
        if not re.match(_TRACKING_SCHEME, uri):
            raise ValueError("give a server or a database: http://HOST:5000, or sqlite:///FILE.")
        return uri

    @model_validator(mode="after")
    def _registers_what_it_logs(self) -> Self:
        if self.register_as and not self.log_model:
            raise bad_key("register", "it needs tracking.log_model. Remove one of the two keys.")
        return self

    @field_serializer("uri")
    def _without_password(self, uri: str | None) -> str | None:
        return uri and hide_passwords(uri)


class Branch(Section):
    run: Folder
    """The folder of a run, or an earlier stage, to [go on from](studies.md#branches)."""
    step: int = Field(ge=1, le=10**12)
    """Of the checkpoint whose weights, optimizer and place in the data are taken."""


class Job(Section):
    name: str
    """The run lives in `output/name/`. By default it is the file's name."""
    seed: int = Field(1, ge=0, lt=1 << 63)
    """Of the first weights, the order, the training masks and dropout."""
    output: Folder = Field(cast(Place, "runs"), validate_default=True)
    """A folder that every node sees, or [`s3://BUCKET/PATH`](s3.md)."""
    task: SerializeAsAny[TaskOptions]
    data: Data
    tokenizer: TokenizerSpec | None = None
    """A hub name, a file, a folder or an earlier stage, or one to train; see
    [tokenizers](data.md#tokenizers). By default the pretrained model's."""
    model: Model
    branch: Branch | None = None
    batch: BatchSize = BatchSize()
    train: Training = Training()
    cluster: ClusterOptions = ClusterOptions()
    tracking: Tracking = Tracking()

    _copies: Mapping[str, str] = PrivateAttr({})
    _as_given: "Job | None" = PrivateAttr(None)

    @field_validator("name")
    @classmethod
    def _names_a_folder(cls, name: str) -> str:
        """A run of a study lies in the study's folder, and so has slashes in its name."""
        if not all(re.fullmatch(_FOLDER_NAME, part) for part in name.split("/", 2)):
            raise ValueError(NAMES_A_FOLDER)
        if name.partition("/")[0] in (DATABASE, ARTIFACTS):
            raise ValueError(f"MLflow keeps its own {name} there. Choose another name.")
        return name

    @field_validator("task", mode="before")
    @classmethod
    def _task_options(cls, given: Any) -> Any:
        given = {"type": given} if isinstance(given, str) else given
        if not isinstance(given, dict):
            return given
        kind, file = str(given.get("type") or ""), given.get("file")
        if ":" in kind:
            file = file and str(Path(str(place(str(file)))).resolve())
        elif (kind := kind.lower()) not in task_types():
            problem = f"there is no task {kind}." if kind else "this key is missing."
            own = " A task of your own is module:Class." * ("." in kind)
            raise bad_key("type", f"{problem} {suggest(kind, task_types())}{own}")
        elif file:
            raise bad_key("file", "only a task of your own, module:Class, has one. Remove the key.")
        return find_task(kind, file).Options.model_validate(given | {"type": kind, "file": file})

    @model_validator(mode="after")
    def _fits_together(self) -> Self:
        if synthetic := self.data.synthetic:
            self._suits(synthetic)
        elif self.tokenizer is None and self.model.pretrained is None:
            raise bad_key(
                "tokenizer",
                "a fresh model needs one: a hub name, a dict.txt, or {train: wordpiece}. "
                "Only data of {format: synthetic} has its own.",
            )
        if self.branch and self.train.steps is not None and self.train.steps <= self.branch.step:
            raise bad_key(
                "train.steps",
                f"a branch counts on from branch.step, {self.branch.step}. Give more than that.",
            )
        for key in ("tokens", "micro_tokens"):
            if (size := getattr(self.batch, key)) and size < self.longest_example:
                each = " for each side" if self.task.sides else ""
                raise bad_key(
                    f"batch.{key}",
                    f"{size} is below data.max_length, {self.data.max_length}{each}, "
                    "so an example would not fit. Raise it, or lower data.max_length.",
                )
        return self

    def _suits(self, synthetic: Synthetic) -> None:
        if self.tokenizer or self.model.pretrained:
            raise bad_key(
                "tokenizer" if self.tokenizer else "model.pretrained",
                "synthetic data has a vocabulary of its own, for a model.architecture. "
                "Remove the key; the source's `words` sets the size.",
            )
        for source in self.data.sources:
            if not isinstance(source, Synthetic) or source.words != synthetic.words:
                raise bad_key("data", "make all sources synthetic, with the same words, or none.")
            # A target's start token comes on top of its length.
            needed = max(source.length, source.target_length + 1 if self.task.sides else 0)
            if needed > self.data.max_length:
                raise bad_key("data.max_length", f"this synthetic data needs {needed}. Raise it.")

    @property
    def longest_example(self) -> int:
        return self.data.max_length * max(1, len(self.task.sides))

    @property
    def folder(self) -> Place:
        return self.output / self.name

    @property
    def cache(self) -> Place:
        return self.data.cache or self.output / ".cache"

    @property
    def step_size(self) -> tuple[int, Literal["tokens", "examples"]]:
        if self.batch.examples:
            return self.batch.examples, "examples"
        return self.batch.tokens or max(4096, self.longest_example), "tokens"

    @property
    def micro_tokens(self) -> int:
        return self.batch.micro_tokens or max(8192, self.longest_example)

    @property
    def copies(self) -> Mapping[str, str]:
        """By key, where the run has its own copy of a tokenizer or of a model's config."""
        return self._copies

    @property
    def as_given(self) -> "Job":
        """This job before it took anything from its run."""
        return self._as_given or self

    def reading(self, copies: Mapping[str, str], given: "Job") -> "Job":
        """Return this job, which stands for `given`, with its run's copies of inputs."""
        model = self.model.model_copy()
        model._copy_at = copies.get("model.pretrained")
        job = self.model_copy(update={"model": model})
        job._copies = copies
        job._as_given = given.model_copy(update={"tracking": Tracking()})  # It may hold a password.
        return job

    def to_plain(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude_none=True)


def flatten(tree: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested mappings as one, with dotted keys. A task's own are values: their keys are labels."""
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        nested = isinstance(value, dict) and prefix != "task."
        flat |= flatten(value, f"{prefix}{key}.") if nested else {f"{prefix}{key}": value}
    return flat
