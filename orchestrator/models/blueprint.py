"""A job's `model` section as a checked transformers config, from which any process can build it."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import transformers

from orchestrator.models import configs
from orchestrator.models.config_keys import CALL_OPTIONS, require_effect, unset_sizes
from orchestrator.models.configs import set_for_text, text_config
from orchestrator.models.driver import checkpoint_activations
from orchestrator.models.encoders import token_types
from orchestrator.models.experts import (
    choose_expert_kernel,
    keep_expert_capacity,
    require_used_coefficients,
)
from orchestrator.models.meta_model import Shapes, fresh_model, meta_model, shapes_of
from orchestrator.models.positions import fit_positions
from orchestrator.models.weights import (
    Pretrained,
    save_stock,
    stored_generation_config,
    with_vocabulary,
)
from orchestrator.pretrained import model_files, model_weights
from orchestrator.spec import Job, Model, flatten
from orchestrator.tokenizer import StockTokenizer, TokenizerPair, save_tokenizer
from pipelines.errors import InputError, one_line
from pipelines.tokenization import Tokenizer


@dataclass(frozen=True)
class Blueprint:
    auto_class: str  # such as AutoModelForMaskedLM
    config: Any
    spec: Model
    positions: int | None  # the longest example that the model can take
    origin: Pretrained | None
    notes: tuple[str, ...]  # on how the model differs from what its config asked for
    sized: Mapping[str, int]  # the dotted keys of `model.config` that `data.max_length` has set
    recipe: "_ConfigRecipe"

    @classmethod
    def of(cls, auto_class: str, job: Job, tokenizer: Tokenizer, **from_task: Any) -> Self:
        spec = job.model
        recipe = _ConfigRecipe.of(spec, tokenizer, from_task)
        _require_suited(recipe.base, auto_class, job)
        settings = configs.checked_settings(recipe.base, spec.config)
        with _blaming_the_config(recipe.base, spec):
            config = recipe.config_with(settings)
            configs.check_heads(config)
            outline = meta_model(auto_class, config)
            if spec.pretrained and settings:
                _require_same_shapes(meta_model(auto_class, recipe.config_with({})), outline)
            fitted = fit_positions(config, outline, job, partial(meta_model, auto_class))
        _check_sharding(job, config, outline)

        config = fitted.config
        notes = [fitted.note] if fitted.note else []
        origin = None
        if spec.pretrained:
            origin = _origin(auto_class, spec.pretrained, recipe.base, config)
            config = deepcopy(config)
            notes += _fit_vocabulary(config, tokenizer, job)
        return cls(
            auto_class, config, spec, fitted.count, origin, tuple(notes), fitted.sized, recipe
        )

    @property
    def pretrained(self) -> str | None:
        return self.spec.pretrained

    @property
    def trained_labels(self) -> tuple[str, ...]:
        """The labels of the pretrained model's head, if that is a classifier."""
        return self.origin.labels if self.origin else ()

    @property
    def weights(self) -> Path | None:
        """The folder of the first weights. None if they are fresh, or a checkpoint has them."""
        return model_weights(self.spec) if self.pretrained else None

    @property
    def default_lr(self) -> float:
        """Adam's best rate falls as one over the width, and is far lower for trained weights."""
        width = getattr(text_config(self.config), "hidden_size", None) or 768
        rate = min(5e-5 * 768 / width, 3e-4) if self.pretrained else min(3e-3 * 128 / width, 3e-3)
        return float(f"{rate:.2g}")

    def with_padding(self, pad_id: int) -> Self:
        """Return this blueprint for a model that takes that token as padding."""
        config = deepcopy(self.config)
        set_for_text(config, "pad_token_id", pad_id)
        return replace(self, config=config)

    def meta_model(self) -> Any:
        return meta_model(self.auto_class, self.config)

    def shapes(self) -> Shapes:
        """Return the shape of each of the stock model's tensors, by name."""
        return shapes_of(self.meta_model())

    def fresh_tensors(self) -> list[str]:
        """Return the names of the tensors that the pretrained weights lack, without loading any."""
        if not (self.origin and (folder := self.weights)):
            return []
        return self.origin.fresh_tensors(self.origin.stored_tensors(folder))

    def require_effective_keys(self) -> None:
        """Refuse a key of `model.config` that the model would ignore."""
        if settings := configs.checked_settings(self.recipe.base, self.spec.config):
            outline = self.meta_model()
            require_used_coefficients(outline, flatten(settings))
            require_effect(self.recipe.base, settings, self.recipe.config_with, outline)

    def build(self) -> tuple[Any, list[str]]:
        """Return the model in fp32, and notes on what the pretrained weights do not cover."""
        stock, notes = self._with_first_weights()
        choose_expert_kernel(stock)
        keep_expert_capacity(stock)
        if self.pretrained and stock.can_generate():
            stock.generation_config = stored_generation_config(model_files(self.spec))
        return stock, [*notes, *self.notes]

    def save(self, stock: Any, tokenizer: StockTokenizer, folder: Path, **settings: Any) -> None:
        """`settings` are the tokenizer's."""
        self._save_model(stock, folder)
        self._keep_loadable(stock.config, folder)
        _write_call_options(self.spec.config, folder / "config.json")
        # A stock pipeline gives the model token types only if they are listed here.
        typed = ["token_type_ids"] if token_types(self.config) > 1 else []
        usual = {
            "model_input_names": ["input_ids", *typed, "attention_mask"],
            "model_max_length": self.positions
            or TokenizerPair.of(tokenizer).source.model_max_length,
            "truncation_side": "right",
        }
        save_tokenizer(tokenizer, folder, usual | settings)

    def _with_first_weights(self) -> tuple[Any, list[str]]:
        if not (self.origin and (folder := self.weights)):
            return fresh_model(self.auto_class, self.config), []
        origin = self.origin
        grows = text_config(self.config).vocab_size != text_config(origin.config).vocab_size
        if not grows:
            origin = replace(origin, config=self.config)
        stock, fresh = origin.load(folder)
        if grows:
            stock = with_vocabulary(stock, self.auto_class, self.config)
        return stock, origin.notes(fresh)

    def _keep_loadable(self, saved: Any, folder: Path) -> None:
        """A causal model may keep only its text config, for which the auto class has no model."""
        if type(saved) not in getattr(transformers, self.auto_class)._model_mapping:
            whole = deepcopy(self.config)
            whole.architectures = saved.architectures
            whole.save_pretrained(folder)

    def _save_model(self, stock: Any, folder: Path) -> None:
        save_stock(stock, folder)


@dataclass(frozen=True)
class _ConfigRecipe:
    """All that makes the config, but for `model.config`."""

    spec: Model
    base: Any  # the architecture's default config, or the pretrained one
    stored: Mapping[str, Any]  # the content of the pretrained config.json
    tokenizer: Tokenizer
    from_task: Mapping[str, Any]

    @classmethod
    def of(cls, spec: Model, tokenizer: Tokenizer, from_task: Mapping[str, Any]) -> Self:
        if not spec.pretrained:
            base = configs.default_config(str(spec.architecture))
            return cls(spec, base, {}, tokenizer, from_task)
        folder = model_files(spec)
        base = configs.stored_config(folder)
        stored, _ = transformers.PreTrainedConfig.get_config_dict(folder)
        return cls(spec, base, stored, tokenizer, from_task)

    def config_with(self, settings: Mapping[str, Any]) -> Any:
        if not self.spec.pretrained:
            return configs.fresh_config(self.base, settings, self.tokenizer, self.from_task)
        return configs.pretrained_config(self.base, self.stored, settings, self.from_task)


def _require_suited(base: Any, auto_class: str, job: Job) -> None:
    if type(base) not in getattr(transformers, auto_class)._model_mapping:
        problem = f"transformers has no {auto_class} for {base.model_type}"
    elif auto_class == "AutoModelForSeq2SeqLM" and not base.is_encoder_decoder:
        problem = f"{base.model_type} has no encoder for a source text"
    elif quantization := getattr(base, "quantization_config", None):
        raise InputError(
            f"model.pretrained: its weights are quantized ({quantization.get('quant_method')}), "
            "and training needs them as floats. Use the unquantized release of the model."
        )
    else:
        return
    raise InputError(f"model: {problem}. Choose a model that suits {job.task.type}.")


@contextmanager
def _blaming_the_config(base: Any, spec: Model) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except ImportError as error:
        raise InputError(
            f"model: {base.model_type} needs a package that is missing: {one_line(error)}."
        ) from None
    except Exception as error:  # each architecture refuses in its own way
        cause = f"{type(error).__name__}: {one_line(error)}"
        if spec.config:
            problem = f"model.config: {base.model_type} refuses these values"
        else:
            problem = f"model: transformers cannot build this {base.model_type}"
        hint = unset_sizes(base) if "NoneType" in cause else ""
        raise InputError(f"{problem}: {cause}.{hint}") from None


def _origin(auto_class: str, name: str, base: Any, config: Any) -> Pretrained:
    trained_as = next(iter(base.architectures or ()), None)
    labels: tuple[str, ...] = ()
    if "SequenceClassification" in (trained_as or ""):
        labels = tuple(label for _, label in sorted(base.id2label.items()))
    return Pretrained(name, auto_class, config, trained_as, labels)


def _require_same_shapes(trained: Any, wanted: Any) -> None:
    shapes = shapes_of(trained)
    for name, shape in shapes_of(wanted).items():
        if shapes.get(name, shape) != shape:
            raise InputError(
                f"model.config: it changes the shape of the pretrained {name}. "
                "Remove the keys that set sizes, or use model.architecture."
            )


def _fit_vocabulary(config: Any, tokenizer: Tokenizer, job: Job) -> list[str]:
    """Give a pretrained config a row for each token that was added to its tokenizer."""
    rows = getattr(text_config(config), "vocab_size", None)
    if rows is None or tokenizer.size <= rows:
        return []
    added = {token["id"] for token in json.loads(tokenizer.definition)["added_tokens"]}
    if job.tokenizer and not added.issuperset(range(rows, tokenizer.size)):
        raise InputError(
            f"tokenizer: it has {tokenizer.size} tokens, but the pretrained model has {rows}. "
            "Use the tokenizer that the model was trained with."
        )
    set_for_text(config, "vocab_size", tokenizer.size)
    if getattr(config, "decoder_vocab_size", None) == rows:
        config.decoder_vocab_size = tokenizer.size
    return [
        f"The model's {rows:,} embeddings grow to the tokenizer's {tokenizer.size:,}. "
        "Each new one starts as their mean."
    ]


def _check_sharding(job: Job, config: Any, outline: Any) -> None:
    if job.train.activation_checkpointing:
        checkpoint_activations(outline)
    stored = flatten(config.to_dict())
    drops = (key for key, value in stored.items() if "layerdrop" in key and value)
    if job.cluster.sharding == "fsdp" and (key := next(drops, None)):
        raise InputError(
            f"model.config.{key}: with cluster.sharding: fsdp, every worker must run every layer. "
            "Set it to 0."
        )


def _write_call_options(settings: Mapping[str, Any], file: Path) -> None:
    """Add the keys that training does without. `save_pretrained` would refuse some of them."""
    options = {k: v for k, v in flatten(dict(settings)).items() if k.split(".")[-1] in CALL_OPTIONS}
    if not options:
        return
    stored = json.loads(file.read_text("utf-8"))
    for name, value in options.items():
        *parts, key = name.split(".")
        section = stored
        for part in parts:
            section = section.get(part, section)  # A causal model may keep only its text config.
        section[key] = value
    file.write_text(json.dumps(stored, indent=2, sort_keys=True) + "\n", "utf-8")
