"""Making a transformers config from a job's `model` section, its tokenizer and its task."""

import re
from collections.abc import Mapping
from copy import deepcopy
from pathlib import Path
from typing import Any

import transformers

from orchestrator.models.config_keys import (
    CALL_OPTIONS,
    FROM_TOKENIZER,
    TEXT_PARTS,
    check_keys,
    check_values,
    known_keys,
    parts_of,
)
from pipelines.errors import InputError, one_line, suggest
from pipelines.tokenization import Tokenizer

# Of a pretrained config: how its last user ran it, and code that a stock model does not need.
_NOT_INHERITED = (
    *CALL_OPTIONS,
    "attn_implementation",
    "auto_map",
    "experts_implementation",
    "gradient_checkpointing",
    "torchscript",
)
_ROTARY_KEYS = {"rope_parameters", "rope_scaling", "rope_theta"}
_HEAD_WIDTH = re.compile(r".*head_dim|d_kv|d_head|dim_head|kv_channels|.*head_size")


def text_configs(config: Any) -> dict[str, Any]:
    """Return the configs that describe the text model, by their dotted key. A flat one has ""."""
    nested: dict[str, Any] = {}
    for key, part in parts_of(config).items():
        if key in TEXT_PARTS:
            nested |= {f"{key}.{rest}": text for rest, text in text_configs(part).items()}
    return nested or {"": config}


def text_config(config: Any) -> Any:
    """Return the config of the text model. Of an encoder and a decoder, it is the decoder's."""
    texts = text_configs(config)
    return texts.get("decoder.") or next(iter(texts.values()))


def set_for_text(config: Any, key: str, value: Any) -> None:
    """Set a key in the text model's configs, and in the outer config if that has it too."""
    if key in vars(config):
        setattr(config, key, value)
    for text in text_configs(config).values():
        setattr(text, key, value)


def default_config(architecture: str) -> Any:
    if architecture not in transformers.CONFIG_MAPPING:
        hint = suggest(architecture, transformers.CONFIG_MAPPING.keys())
        if architecture == "transformer" or not hint.endswith("?"):  # as fairseq calls its model
            hint = "Give a transformers model type, such as modernbert, llama or mbart."
        raise InputError(f"model.architecture: there is no {architecture}. {hint}")
    try:
        return transformers.CONFIG_MAPPING[architecture]()
    except Exception as error:  # each config class refuses in its own way
        raise InputError(
            f"model.architecture: transformers cannot make a default {architecture}: "
            f"{one_line(error)}. Choose another architecture."
        ) from None


def stored_config(folder: Path) -> Any:
    if not (folder / "config.json").is_file():
        raise InputError(
            f"model.pretrained: there is no config.json in {folder}. "
            "Give a model's folder, a finished run or a hub name."
        )
    try:
        return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # each config class fails in its own way
        raise InputError(
            f"model.pretrained: {folder} could not be loaded: {one_line(error)}."
        ) from None


def checked_settings(base: Any, given: Mapping[str, Any]) -> dict[str, Any]:
    """Return `model.config`, with each key of the text model moved into that model's config."""
    texts = {path: text for path, text in text_configs(base).items() if path}
    text_keys = {path: known_keys(text) for path, text in texts.items()}
    movable = {"vocab_size"} if texts else set()  # which a text config may have more of
    check_keys(
        base,
        [key for key in given if key not in movable],
        also_known=set().union(*text_keys.values()),
    )
    settings = deepcopy(dict(given))
    outer_keys = (base.to_dict().keys() | base.attribute_map.keys()) - movable
    for key in (key for key in given if key not in outer_keys):
        for path in (path for path in texts if key in text_keys[path]):
            section = _section(settings, path)
            if key in section:
                raise InputError(f"model.config.{key}: {path}{key} is given too. Remove one.")
            section[key] = given[key]
            settings.pop(key, None)
    check_values(base, settings)
    return settings


def fresh_config(
    base: Any, settings: Mapping[str, Any], tokenizer: Tokenizer, from_task: Mapping[str, Any]
) -> Any:
    """Return the config of a model that has the tokenizer's vocabulary and special ids."""
    tokens = _token_settings(base, tokenizer) | dict(from_task)
    config = type(base)(**tokens | _over_defaults(base, _for_training(settings)))
    if config.is_encoder_decoder and getattr(config, "decoder_start_token_id", None) is None:
        # T5's classifier has a decoder too.
        config.decoder_start_token_id = tokenizer.roles.get("pad", 0)
    for path, text in text_configs(config).items():
        if not path:
            continue
        given = _lookup(settings, path)
        inner = _token_settings(text, tokenizer)
        inner |= {key: value for key, value in from_task.items() if key in inner}
        if given.get("vocab_size", inner["vocab_size"]) < inner["vocab_size"]:
            raise InputError(
                f"model.config.{path}vocab_size: the tokenizer has {inner['vocab_size']} tokens, "
                "which is more. Remove the key."
            )
        for key in inner.keys() - given.keys():
            setattr(text, key, inner[key])
    return config


def pretrained_config(
    base: Any, stored: Mapping[str, Any], settings: Mapping[str, Any], from_task: Mapping[str, Any]
) -> Any:
    """Return the config that a model would have if its config.json held these settings too."""
    stored = {**stored, "model_type": base.model_type}
    if "id2label" in from_task:
        stored.pop("num_labels", None)
    return type(base).from_dict(_merged(base, stored, _for_training(settings)) | dict(from_task))


def check_heads(config: Any) -> None:
    """Refuse numbers of attention heads with which the first forward pass would fail."""
    for path, text in text_configs(config).items():
        stored = text.to_dict()
        own_name = text.attribute_map.get
        width = stored.get(own_name("hidden_size", "hidden_size"))
        is_rotary = bool(stored.get("rope_parameters"))
        head_widths = [value for key, value in stored.items() if _HEAD_WIDTH.fullmatch(key)]
        for key in ("num_attention_heads", "decoder_attention_heads"):
            heads = stored.get(own_name(key, key))
            if not (isinstance(heads, int) and isinstance(width, int) and heads):
                continue
            if any(one and one != width / heads for one in head_widths):
                continue
            if width % (2 * heads if is_rotary else heads):
                raise InputError(
                    f"model.config.{path}{own_name(key, key)}: {heads} heads do not divide "
                    f"{own_name('hidden_size', 'hidden_size')}, {width}"
                    f"{', into even widths' if is_rotary else ''}. Change one of the two."
                )


def check_head_groups(config: Any) -> None:
    """Refuse a number of key-value heads that the attention heads cannot share."""
    for path, text in text_configs(config).items():
        stored = text.to_dict()
        heads = stored.get("num_attention_heads")
        groups = stored.get("num_key_value_heads")
        if isinstance(heads, int) and isinstance(groups, int) and groups and heads % groups:
            raise InputError(
                f"model.config.{path}num_key_value_heads: {groups} does not divide "
                f"num_attention_heads, {heads}. Set it to a number that does, such as {heads}."
            )


def _section(settings: dict[str, Any], path: str) -> dict[str, Any]:
    for key in path.split(".")[:-1]:
        if not isinstance(settings.setdefault(key, {}), dict):
            raise InputError(f"model.config.{key}: give a mapping of its keys.")
        settings = settings[key]
    return settings


def _lookup(settings: Mapping[str, Any], path: str) -> Mapping[str, Any]:
    for key in path.split(".")[:-1]:
        settings = settings.get(key) or {}
    return settings


def _for_training(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy without the call options, which only the export has."""
    return {
        key: _for_training(value) if isinstance(value, dict) else deepcopy(value)
        for key, value in settings.items()
        if key not in CALL_OPTIONS
    }


def _over_defaults(base: Any, settings: dict[str, Any]) -> dict[str, Any]:
    """Keep the outer model's defaults for a nested config, which any given key would discard."""
    for key, spec in getattr(base, "sub_configs_defaults", {}).items():
        if isinstance(settings.get(key), dict) and "model_type" not in settings[key]:
            settings[key] = deepcopy(spec.init_kwargs) | settings[key]
    return settings


def _token_settings(base: Any, tokenizer: Tokenizer) -> dict[str, Any]:
    roles = tokenizer.roles
    ids = {"bos": roles.get("cls"), "eos": roles.get("sep"), **roles}
    stored = base.to_dict()
    settings = {key: ids.get(key.split("_")[0]) for key in stored if FROM_TOKENIZER.fullmatch(key)}
    if stored.get("unpadded_vocab_size"):
        settings["unpadded_vocab_size"] = tokenizer.size
    return settings | {"vocab_size": tokenizer.size}


def _merged(base: Any, stored: Mapping[str, Any], settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return a stored config's keys with the settings over them, nested configs key by key."""
    own_name = base.attribute_map.get
    changes = {own_name(key, key): value for key, value in settings.items()}
    dropped = {*_NOT_INHERITED, *changes}
    merged = {
        key: deepcopy(one) for key, one in stored.items() if own_name(key, key) not in dropped
    }
    for key, part in parts_of(base).items():
        inner = changes.get(key, {})
        if isinstance(inner, dict) and (inner or stored.get(key)):
            changes[key] = _merged(part, stored.get(key) or part.to_dict(), inner)
    if getattr(base, "rope_parameters", None) and changes.keys() & _ROTARY_KEYS:
        for key in _ROTARY_KEYS:
            merged.pop(key, None)
        changes["rope_parameters"] = _rotary_parameters(base.rope_parameters, changes)
        changes.pop("rope_theta", None)
        changes.pop("rope_scaling", None)
    return merged | changes


def _rotary_parameters(trained: dict[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """A new scaling keeps the trained base frequency, which would otherwise become the default."""
    given = changes.get("rope_scaling") or changes.get("rope_parameters") or {}
    theta = {"rope_theta": changes["rope_theta"]} if "rope_theta" in changes else {}
    if any(isinstance(one, dict) for one in trained.values()):
        # There is a set for each kind of layer. The older flat keys mean that of the global layers.
        if not any(isinstance(one, dict) for one in given.values()):
            given = {"full_attention": given}
        layers = {kind: {"rope_parameters": one} for kind, one in given.items()}
        layers["full_attention"] = layers.get("full_attention", {}) | theta
        return {
            kind: one and _rotary_parameters(one, layers.get(kind, {}))
            for kind, one in trained.items()
        }
    removes_scaling = changes.get("rope_scaling", True) is None
    if removes_scaling or given.keys() & {"rope_type", "type"}:
        lasting = re.compile("rope_theta|partial_rotary_factor|mrope.*")
        trained = {key: value for key, value in trained.items() if lasting.fullmatch(key)}
    return trained | given | theta
