"""A job's `model` section as a checked transformers config, from which any process can build it."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
import transformers

from orchestrator.models.driver import checkpoint_activations
from orchestrator.models.encoders import first_position, token_types
from orchestrator.pretrained import model_files, model_weights
from orchestrator.spec import Job, Model
from orchestrator.tokenizer import StockTokenizer, TokenizerPair, save_tokenizer
from pipelines.errors import InputError, one_line, suggest
from pipelines.tokenization import Tokenizer

_FROM_TOKENIZER = re.compile(r"vocab_size|(pad|bos|eos|cls|sep|mask|unk)_(token_id|index)")
_FROM_SIDES = ("decoder_vocab_size", "decoder_start_token_id", "share_encoder_decoder_embeddings")
_FROM_TASK = ("num_labels", "id2label", "label2id", "problem_type")
_NOT_SETTINGS = re.compile(r"_.*|model_type|architectures|transformers_version|dtype|return_dict")
_ACTIVATION = re.compile(r"hidden_act|(hidden|classifier)_activation|activation_function")
_COUNT = re.compile(
    r".*_size|(num|n)_.*|.*dim|max_position_embeddings|.*_(layers|heads)|d_(model|ff|kv)|local_attention"
)
# ModernBERT takes these, as its published configs have them, but stores them under other names.
_SHORTHANDS = {
    "modernbert": ("global_attn_every_n_layers", "global_rope_theta", "local_rope_theta")
}


@dataclass(frozen=True)
class Blueprint:
    auto_class: str  # such as AutoModelForMaskedLM
    config: Any
    spec: Model
    positions: int | None  # the longest example that the model can take
    trained_labels: tuple[str, ...]  # of the pretrained model's head, if that is a classifier

    @classmethod
    def of(cls, auto_class: str, job: Job, tokenizer: Tokenizer, **from_task: Any) -> Self:
        spec, auto = job.model, getattr(transformers, auto_class)
        base = (
            _load_config(str(model_files(spec)))
            if spec.pretrained
            else _default_config(str(spec.architecture))
        )
        if type(base) not in auto._model_mapping:
            raise InputError(
                f"model: transformers has no {auto_class} for {base.model_type}. "
                f"Choose a model that suits {job.task.type}."
            )
        _check_settings(base, spec.config)
        was_classifier = any("SequenceClassification" in name for name in base.architectures or ())
        labels = tuple(label for _, label in sorted(base.id2label.items())) * was_classifier
        try:
            if spec.pretrained:
                base = type(base).from_dict(base.to_dict() | from_task)
                config = type(base).from_dict(base.to_dict() | _canonical(base, spec.config))
            else:
                config = type(base)(**_token_settings(base, tokenizer) | from_task | spec.config)
            _check_heads(config)
            outline = _outline(auto, config)
        except InputError:
            raise
        except Exception as error:  # each architecture refuses in its own way
            raise InputError(
                f"model.config: {base.model_type} refuses these values: {one_line(error)}."
            ) from None
        if spec.pretrained:
            _check_fits_weights(_outline(auto, base), outline, tokenizer)

        positions = getattr(config, "max_position_embeddings", None)
        positions = positions and positions - first_position(outline)
        if positions is not None and job.data.max_length > positions:
            other_fix = "" if spec.pretrained else ", or raise model.config.max_position_embeddings"
            raise InputError(
                f"data.max_length: {job.data.max_length} is beyond the model's {positions} "
                f"positions. Lower it{other_fix}."
            )
        _check_sharding(job, config, outline)
        return cls(auto_class, config, spec, positions, labels)

    @property
    def pretrained(self) -> str | None:
        return self.spec.pretrained

    @property
    def weights(self) -> Path | None:
        """The folder of the first weights. None if they are fresh, or a checkpoint has them."""
        return model_weights(self.spec) if self.pretrained else None

    @property
    def default_lr(self) -> float:
        """Adam's best rate falls as one over the width, and is far lower for trained weights."""
        width = getattr(self.config, "hidden_size", 768)
        rate = min(5e-5 * 768 / width, 3e-4) if self.pretrained else min(3e-3 * 128 / width, 3e-3)
        return float(f"{rate:.2g}")

    def build(self) -> tuple[Any, list[str]]:
        """The model in fp32, and a note if the pretrained weights do not cover it."""
        auto = getattr(transformers, self.auto_class)
        options = {"dtype": torch.float32, "trust_remote_code": False}
        # A model writes its choice of attention into its config.
        config = type(self.config).from_dict(self.config.to_dict())
        if not (weights := self.weights):
            return auto.from_config(config, **options), []
        try:
            stock, loading = auto.from_pretrained(
                weights,
                config=config,
                output_loading_info=True,
                ignore_mismatched_sizes=bool(self.trained_labels),  # a head for other labels
                **options,
            )
        except Exception as error:  # the hub, safetensors and torch fail in their own ways
            raise InputError(
                f"model.pretrained: the weights of {self.pretrained} could not be loaded: "
                f"{one_line(error)}."
            ) from None
        resized = (name for name, *_ in loading["mismatched_keys"])
        if not (missing := sorted([*loading["missing_keys"], *resized])):
            return stock, []
        fresh = f"{missing[0]} and {len(missing) - 1} more tensors start fresh"
        return stock, [f"{fresh}, as {self.pretrained} lacks them."]

    def save(self, stock: Any, tokenizer: StockTokenizer, folder: Path, **settings: Any) -> None:
        """`settings` are the tokenizer's."""
        stock.save_pretrained(folder)
        # A stock pipeline gives the model token types only if they are listed here.
        typed = ["token_type_ids"] if token_types(self.config) > 1 else []
        usual = {
            "model_input_names": ["input_ids", *typed, "attention_mask"],
            "model_max_length": self.positions
            or TokenizerPair.of(tokenizer).source.model_max_length,
            "truncation_side": "right",
        }
        save_tokenizer(tokenizer, folder, usual | settings)


def _default_config(name: str) -> Any:
    if name not in transformers.CONFIG_MAPPING:
        hint = suggest(name, transformers.CONFIG_MAPPING.keys())
        if name == "transformer" or not hint.endswith("?"):  # as fairseq calls its model
            hint = "Give a transformers model type, such as modernbert, llama or mbart."
        raise InputError(f"model.architecture: there is no {name}. {hint}")
    try:
        return transformers.CONFIG_MAPPING[name]()
    except ValueError as error:
        raise InputError(
            f"model.architecture: {name} has no defaults: {one_line(error)}."
        ) from None


def _load_config(location: str) -> Any:
    if Path(location).is_absolute() and not (Path(location) / "config.json").is_file():
        raise InputError(
            f"model.pretrained: there is no config.json in {location}. "
            "Give a model's folder, a finished run or a hub name."
        )
    try:
        return transformers.AutoConfig.from_pretrained(location, trust_remote_code=False)
    except Exception as error:  # the hub and each config class fail in their own ways
        raise InputError(
            f"model.pretrained: {location} could not be loaded: {one_line(error)}."
        ) from None


def _check_settings(base: Any, settings: dict[str, Any]) -> None:
    """transformers would keep an unknown key, and ignore it."""
    from transformers.activations import ACT2FN

    known = {*base.to_dict(), *base.attribute_map, *_SHORTHANDS.get(base.model_type, ())}
    known = {key for key in known if not _NOT_SETTINGS.fullmatch(key)}
    for key, value in settings.items():
        is_number = isinstance(value, int | float) and not isinstance(value, bool)
        if _FROM_TOKENIZER.fullmatch(key) or key in _FROM_SIDES:
            problem = "this comes from the tokenizer. Remove the key."
        elif key in _FROM_TASK:
            problem = "this comes from the task's labels. Remove the key."
        elif base.attribute_map.get(key, key) != key and base.attribute_map[key] in settings:
            problem = f"this is another name for {base.attribute_map[key]}. Remove one."
        elif key not in known:
            problem = f"{base.model_type} has no such key. {suggest(key, known)}"
        elif re.search("dropout|pdrop|layerdrop", key) and is_number and not 0 <= value < 1:
            problem = f"it must be at least 0 and below 1, not {value}."
        elif _COUNT.fullmatch(key) and is_number and value < 1 and getattr(base, key, 1) != 0:
            problem = f"it must be at least 1, not {value}."
        elif _ACTIVATION.fullmatch(key) and str(value) not in ACT2FN:
            problem = f"there is no activation {value}. {suggest(str(value), ACT2FN)}"
        elif key.endswith(("_eps", "_range", "_theta")) and is_number and not value > 0:
            problem = f"it must be above 0, not {value}."
        else:
            continue
        raise InputError(f"model.config.{key}: {problem}")


def _canonical(base: Any, settings: dict[str, Any]) -> dict[str, Any]:
    if shorthands := settings.keys() & set(_SHORTHANDS.get(base.model_type, ())):
        raise InputError(
            f"model.config.{min(shorthands)}: in a pretrained model, "
            "set layer_types or rope_parameters instead."
        )
    return {base.attribute_map.get(key, key): value for key, value in settings.items()}


def _token_settings(base: Any, tokenizer: Tokenizer) -> dict[str, Any]:
    roles = tokenizer.roles
    ids = {"bos": roles.get("cls"), "eos": roles.get("sep"), **roles}
    keys = (key for key in base.to_dict() if _FROM_TOKENIZER.fullmatch(key))
    return {key: ids.get(key.split("_")[0]) for key in keys} | {"vocab_size": tokenizer.size}


def _check_heads(config: Any) -> None:
    if hasattr(config, "d_kv"):  # T5 sets their width by itself.
        return
    width, own_name = getattr(config, "hidden_size", 0), config.attribute_map.get
    rotary = bool(getattr(config, "rope_parameters", None))
    for key in ("num_attention_heads", "decoder_attention_heads"):
        heads = getattr(config, key, 0)
        if isinstance(heads, int) and heads and width % (2 * heads if rotary else heads):
            raise InputError(
                f"model.config.{own_name(key, key)}: {heads} heads do not divide "
                f"{own_name('hidden_size', 'hidden_size')}, {width}"
                f"{', into even widths' if rotary else ''}. Change one of the two."
            )


def _check_sharding(job: Job, config: Any, outline: Any) -> None:
    if job.train.activation_checkpointing:
        checkpoint_activations(outline)
    drops = (key for key, value in config.to_dict().items() if "layerdrop" in key and value)
    if job.cluster.sharding == "fsdp" and (key := next(drops, None)):
        raise InputError(
            f"model.config.{key}: with cluster.sharding: fsdp, every worker must run every layer. "
            "Set it to 0."
        )


def _outline(auto: Any, config: Any) -> Any:
    """The model's shapes, without its memory."""
    with torch.device("meta"):
        return auto.from_config(config, trust_remote_code=False)


def _check_fits_weights(trained: Any, wanted: Any, tokenizer: Tokenizer) -> None:
    shapes = {name: weights.shape for name, weights in trained.named_parameters()}
    for name, weights in wanted.named_parameters():
        if shapes.get(name, weights.shape) != weights.shape:
            raise InputError(
                f"model.config: it changes the shape of the pretrained {name}. "
                "Remove the keys that set sizes, or use model.architecture."
            )
    if tokenizer.size > (rows := trained.config.vocab_size):
        raise InputError(
            f"tokenizer: it has {tokenizer.size} tokens, but the pretrained model has {rows}. "
            "Use the tokenizer that the model was trained with."
        )
