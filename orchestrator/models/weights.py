"""Loading pretrained weights into a model that may have another head or a larger vocabulary."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers

from orchestrator.models.meta_model import meta_model, shapes_of
from pipelines.errors import InputError, one_line

_FILES = ("model.safetensors", "pytorch_model.bin")  # in transformers' order of preference
# A model that a run resumes with is built without weights, and so without the hub's kernels.
_LIKE_A_FRESH_ONE = {"dtype": torch.float32, "use_kernels": False}
_OPTIONS = {**_LIKE_A_FRESH_ONE, "output_loading_info": True, "ignore_mismatched_sizes": True}
_GENERATION_FILE = "generation_config.json"


@dataclass(frozen=True)
class Pretrained:
    """A pretrained model, as it is to be loaded for a task."""

    name: str  # as the job gives it
    auto_class: str
    config: Any  # with the job's settings and labels, and the vocabulary that the weights have
    trained_as: str | None  # the stock class that saved the weights, if its config says
    labels: tuple[str, ...]  # of its head, if that classifies whole texts

    def load(self, folder: Path) -> tuple[Any, list[str]]:
        """Return the model in fp32, and the names of the tensors that start fresh."""
        auto = getattr(transformers, self.auto_class)
        with self._loading():
            stock, report = auto.from_pretrained(
                folder, config=deepcopy(self.config), trust_remote_code=False, **_OPTIONS
            )
        foreign = self._foreign_head(stock)
        with torch.no_grad():
            for name in foreign:
                weights = stock.get_parameter(name)
                weights.normal_(std=0.02 if weights.ndim > 1 else 0)
        # Otherwise the export would name its tensors as this folder does, but not after resuming.
        stock._weight_conversions = None
        return stock, self._fresh(stock, report)

    def fresh_tensors(self, stored: Mapping[str, torch.Tensor]) -> list[str]:
        """Return the names that `load` would for these meta tensors, or raise what it would."""
        outline = meta_model(self.auto_class, self.config)
        with self._loading():
            stock, report = type(outline).from_pretrained(
                None,
                config=outline.config,
                state_dict=dict(stored),
                device_map="meta",
                **_OPTIONS,
            )
        return self._fresh(stock, report)

    def stored_tensors(self, folder: Path) -> dict[str, torch.Tensor]:
        """Return the folder's weights as meta tensors, which reads only the files' headers."""
        from transformers.modeling_utils import load_state_dict

        tensors: dict[str, torch.Tensor] = {}
        with self._loading():
            for file in self._files(folder):
                tensors |= load_state_dict(file, map_location="meta")
        return tensors

    def notes(self, fresh: list[str]) -> list[str]:
        if not fresh:
            return []
        tensors = f"{fresh[0]} and {len(fresh) - 1} more tensors"
        if self._has_foreign_head or self.labels:
            return [
                f"The head of {self.name}, a {self.trained_as}, is replaced: {tensors} start fresh."
            ]
        return [f"{tensors} start fresh, as {self.name} lacks them."]

    @property
    def _has_foreign_head(self) -> bool:
        """Whether its last layer, even one of the right shape, was trained for another task."""
        if "SequenceClassification" not in self.auto_class or self.labels:
            return False
        head = (self.trained_as or "").partition("For")[2]
        return head.endswith(("Classification", "MultipleChoice", "QuestionAnswering"))

    def _foreign_head(self, stock: Any) -> list[str]:
        if not self._has_foreign_head:
            return []
        name, layer = label_layer(stock)
        return [name for name, _ in layer.named_parameters(name)]

    def _is_in_label_head(self, stock: Any, name: str) -> bool:
        if "SequenceClassification" not in self.auto_class:
            return False
        is_beside_the_trunk = not name.startswith(f"{stock.base_model_prefix}.")
        return is_beside_the_trunk or name.rpartition(".")[0] == label_layer(stock)[0]

    def _fresh(self, stock: Any, report: Mapping[str, Any]) -> list[str]:
        for name, stored, wanted in sorted(report["mismatched_keys"]):
            if not self._is_in_label_head(stock, name):
                raise InputError(
                    f"model.pretrained: the weights of {self.name} do not fit its config.json: "
                    f"{name} is {list(stored)}, and the config makes it {list(wanted)}. "
                    "Use the config that they were saved with."
                )
        if {name for name, _ in stock.named_parameters()} <= set(report["missing_keys"]):
            raise InputError(
                f"model.pretrained: the weights of {self.name} hold no tensor of a "
                f"{type(stock).__name__}. Use a folder that save_pretrained wrote."
            )
        resized = [name for name, *_ in report["mismatched_keys"]]
        return sorted({*report["missing_keys"], *resized, *self._foreign_head(stock)})

    def _files(self, folder: Path) -> list[Path]:
        configured = getattr(self.config, "transformers_weights", None)
        for name in filter(None, (configured, *_FILES)):
            if (folder / name).is_file():
                return [folder / name]
            index = folder / f"{name.removesuffix('.index.json')}.index.json"
            if index.is_file():
                shards = json.loads(index.read_text("utf-8"))["weight_map"].values()
                return [folder / shard for shard in sorted(set(shards))]
        raise InputError(
            f"model.pretrained: {self.name} has no {' or '.join(_FILES)}. Give a folder that has "
            "its weights, or use model.architecture for fresh ones."
        )

    @contextmanager
    def _loading(self) -> Iterator[None]:
        try:
            yield
        except InputError:
            raise
        except Exception as error:  # safetensors, torch and transformers fail in their own ways
            raise InputError(
                f"model.pretrained: the weights of {self.name} could not be loaded: "
                f"{one_line(error)}."
            ) from None


def label_layer(classifier: Any) -> tuple[str, torch.nn.Module]:
    """Return the linear layer that has a row for each label, and its name."""
    linear = [one for one in classifier.named_modules() if isinstance(one[1], torch.nn.Linear)]
    fitting = [one for one in linear if one[1].out_features == classifier.config.num_labels]
    return (fitting or linear)[-1]


def with_vocabulary(stock: Any, auto_class: str, config: Any) -> Any:
    """Return the model under a config with more tokens. Each new row is the mean of the old."""
    outline = meta_model(auto_class, config)
    shapes = shapes_of(outline)
    tensors = {}
    for name, tensor in stock.state_dict().items():
        for axis, size in enumerate(shapes[name]):
            if extra := size - tensor.shape[axis]:
                mean = tensor.mean(axis, keepdim=True)
                tensor = torch.cat([tensor, mean.repeat_interleave(extra, axis)], axis)
        tensors[name] = tensor
    grown = type(outline).from_pretrained(
        None, config=outline.config, state_dict=tensors, **_LIKE_A_FRESH_ONE
    )
    grown._weight_conversions = None
    return grown


def stored_generation_config(folder: Path) -> Any:
    """Return how the pretrained model generates. Older ones say that in their config.json."""
    try:
        if (folder / _GENERATION_FILE).is_file():
            return transformers.GenerationConfig.from_pretrained(folder)
        stored, _ = transformers.PreTrainedConfig.get_config_dict(folder)
        return transformers.GenerationConfig.from_model_config(stored)
    except Exception as error:  # the file's reader and its validation fail in their own ways
        raise InputError(
            f"model.pretrained: {folder / _GENERATION_FILE} could not be loaded: "
            f"{one_line(error)}. Correct the file, or remove it."
        ) from None


def save_stock(stock: Any, folder: Path, **options: Any) -> None:
    """Call `save_pretrained`, which alone refuses generation settings that it loads and uses."""
    generation = getattr(stock, "generation_config", None)
    if generation is None:
        stock.save_pretrained(folder, **options)
        return
    stock.generation_config = transformers.GenerationConfig()
    try:
        stock.save_pretrained(folder, **options)
    finally:
        stock.generation_config = generation
    generation.to_json_file(folder / _GENERATION_FILE)
