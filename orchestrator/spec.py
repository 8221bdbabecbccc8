"""A job's spec: every key, its default and its range."""

import re
from itertools import chain
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Discriminator,
    Field,
    PlainSerializer,
    PlainValidator,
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
from pipelines.places import Place, S3Path, place
from pipelines.recipes import TaskOptions
from pipelines.section import Section, bad_key
from pipelines.sources.source import Source, Sources, Synthetic
from pipelines.tokenizer_training import TrainedTokenizer

DATABASE, ARTIFACTS = "mlflow.db", "mlartifacts"
_TRACKING_SCHEME = r"https?://|(sqlite|postgresql|mysql|mssql)(\+\w+)?://|databricks|azureml:|arn:"
_MAX_STEP_TOKENS, _MAX_WORKERS = 1 << 28, 1 << 14


def _folder(given: Any) -> Place:
    if not isinstance(given, str | Place):
        raise ValueError(f"give a folder's path, not {given!r}. A number needs quotes.")
    return place(given)


def _located(name: str) -> str:
    """A file or folder's absolute path or S3 URI, or else a hub name as it is."""
    if isinstance(path := place(name), S3Path):
        return str(path)
    if (path / "run.json").is_file():
        return str(path / "model")
    is_hub_name = re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", name)
    is_path = path.exists() or path.suffix.lower() in (".txt", ".json") or not is_hub_name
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


def _is_number(given: Any) -> bool:
    return isinstance(given, int | float) or bool(re.fullmatch(r"0?\.\d+", str(given)))


def _kind_of_validation(given: Any) -> str:
    if isinstance(given, dict) and given and not given.keys() & Source.model_fields.keys():
        return "<named>"
    return "<share>" if _is_number(given) else "<sources>"


def _check_names(given: dict[Any, Any]) -> dict[str, Any]:
    for name in given:
        if not re.fullmatch(r"\w[\w-]{0,39}", str(name)):
            raise ValueError(f"{name!r} cannot name a set. Use up to 40 letters, digits, _ and -.")
    return {str(name): sources for name, sources in given.items()}


Folder = Annotated[Place, PlainValidator(_folder), PlainSerializer(str, when_used="json")]
Location = Annotated[str, Field(min_length=1), AfterValidator(_located)]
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
    target: OneTokenizer


def _number_of_tokenizers(given: Any) -> str:
    names_sides = isinstance(given, dict) and given.keys() & TwoTokenizers.model_fields.keys()
    return "<two>" if names_sides or isinstance(given, TwoTokenizers) else "<one>"


TokenizerSpec = Annotated[
    Annotated[OneTokenizer, Tag("<one>")] | Annotated[TwoTokenizers, Tag("<two>")],
    Discriminator(_number_of_tokenizers),
]


class Data(Section):
    train: Sources
    valid: Validation | None = None
    max_length: int = Field(128, ge=1, le=1 << 20)
    overflow: Overflow | None = None
    cache: Folder | None = None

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
    pretrained: Location | None = None
    config: dict[str, Any] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _has_one_origin(self) -> Self:
        if (self.architecture is None) == (self.pretrained is None):
            raise bad_key("architecture", "give either this key or model.pretrained.")
        return self


class BatchSize(Section):
    tokens: int | None = Field(None, ge=1, le=_MAX_STEP_TOKENS)
    examples: int | None = Field(None, ge=1, le=1 << 20)
    micro_tokens: int | None = Field(None, ge=1)

    @model_validator(mode="after")
    def _has_one_unit(self) -> Self:
        if self.tokens and self.examples:
            raise bad_key("examples", "give either this key or batch.tokens.")
        return self


class ClusterOptions(Section):
    workers: int | tuple[int, int] | None = None
    sharding: Literal["ddp", "fsdp"] = "ddp"
    retries: int = Field(3, ge=0)
    wait: int = Field(900, ge=0)
    timeout: int = Field(1800, ge=1, le=10**7)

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
    experiment: str = Field("samestep", min_length=1, max_length=256)

    @field_validator("uri")
    @classmethod
    def _has_a_scheme(cls, uri: str) -> str:
        if not re.match(_TRACKING_SCHEME, uri):
            raise ValueError("give a server or a database: http://HOST:5000, or sqlite:///FILE.")
        return uri

    @field_serializer("uri")
    def _without_password(self, uri: str | None) -> str | None:
        return uri and hide_passwords(uri)


class Job(Section):
    name: str
    seed: int = Field(1, ge=0, lt=1 << 63)
    output: Folder = Field(Path("runs"), validate_default=True)
    task: SerializeAsAny[TaskOptions]
    data: Data
    tokenizer: TokenizerSpec | None = None
    model: Model
    batch: BatchSize = BatchSize()
    train: Training = Training()
    cluster: ClusterOptions = ClusterOptions()
    tracking: Tracking = Tracking()

    @field_validator("name")
    @classmethod
    def _names_a_folder(cls, name: str) -> str:
        if not re.fullmatch(r"[^./\\\x00-\x1f][^/\\\x00-\x1f]{0,79}", name):
            raise ValueError("it names a folder: up to 80 characters, no slash, no leading dot.")
        if name in (DATABASE, ARTIFACTS):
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
            file = file and str(Path(str(file)).expanduser().resolve())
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

    def to_plain(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude_none=True)


def flatten(tree: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested mappings as one, with dotted keys. A task's own are values: their keys are labels."""
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        nested = isinstance(value, dict) and prefix != "task."
        flat |= flatten(value, f"{prefix}{key}.") if nested else {f"{prefix}{key}": value}
    return flat
