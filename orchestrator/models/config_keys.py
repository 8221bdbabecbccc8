"""Which keys of `model.config` an architecture takes, and which of them it would ignore."""

import inspect
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from copy import deepcopy
from functools import cache
from pathlib import Path
from typing import Any

import transformers

from orchestrator.spec import flatten
from pipelines.errors import InputError, listing, suggest

FROM_TOKENIZER = re.compile(r"vocab_size|(pad|bos|eos|cls|sep|mask|unk)_(token_id|index)")
# They choose what a forward pass returns, or how it is divided. Training makes its own choice.
CALL_OPTIONS = (
    "chunk_size_feed_forward",
    "output_attentions",
    "output_hidden_states",
    "output_router_logits",
    "return_dict",
)

TEXT_PARTS = ("text_config", "encoder", "decoder")  # the nested configs that text goes through

_FROM_SIDES = ("decoder_vocab_size", "decoder_start_token_id", "share_encoder_decoder_embeddings")
_FROM_TASK = ("num_labels", "id2label", "label2id", "problem_type")
_ROTARY = ("rope_theta", "rope_scaling", "partial_rotary_factor")  # older names that still work
_NOT_SETTINGS = re.compile(r"_.*|model_type|architectures|transformers_version|dtype")
_ACTIVATION = re.compile(r"hidden_act|(hidden|classifier)_activation|activation_function")
_COUNT = re.compile(
    r".*_size|(num|n)_.*|.*dim|max_position_embeddings|.*_(layers|heads)|d_(model|ff|kv)|local_attention"
)
_MAY_BE_ZERO = re.compile(r".*(expert|dense|shared|sparse|mtp|nextn|per_layer|window).*")
_OPTIONAL_KEY = re.compile(
    r'(?:(?:get|has)attr\(\s*(?:self\.)?config,|kwargs\.(?:pop|get)\()\s*"(\w+)"'
)
# The modules that read a config on behalf of every architecture.
_COMMON_MODULES = (
    "cache_utils.py",
    "masking_utils.py",
    "modeling_layers.py",
    "modeling_rope_utils.py",
    "modeling_utils.py",
)


def parts_of(config: Any) -> dict[str, Any]:
    """Return the configs nested in this one, such as its `text_config`, by key."""
    parts = {key: getattr(config, key, None) for key in config.sub_configs}
    return {key: part for key, part in parts.items() if part is not None}


def known_keys(config: Any) -> set[str]:
    """Return the config's own keys, and the optional ones that its architecture looks for."""
    config_class: type = type(config)
    known = {*config.to_dict(), *config.attribute_map, *_optional_keys(config_class)}
    if hasattr(config, "rope_parameters"):
        known.update(_ROTARY)
    return {key for key in known if not _NOT_SETTINGS.fullmatch(key)}


def check_keys(base: Any, keys: Iterable[str], *, also_known: Iterable[str] = ()) -> None:
    """Refuse a key that is not the job's to set, or that transformers would keep and ignore."""
    known = {*known_keys(base), *also_known}
    not_the_jobs = {*_FROM_SIDES, *_FROM_TASK, *filter(FROM_TOKENIZER.fullmatch, known)}
    for key in keys:
        if FROM_TOKENIZER.fullmatch(key) or key in _FROM_SIDES:
            problem = "this comes from the tokenizer. Remove the key."
        elif key in _FROM_TASK:
            problem = "this comes from the task's labels. Remove the key."
        elif key not in known:
            problem = f"{base.model_type} has no such key. {suggest(key, known - not_the_jobs)}"
        else:
            continue
        raise InputError(f"model.config.{key}: {problem}")


def check_values(base: Any, settings: Mapping[str, Any], prefix: str = "model.config") -> None:
    """Refuse a value that is out of its range, in a nested text config too."""
    from transformers.activations import ACT2FN

    parts = parts_of(base)
    for key, value in settings.items():
        is_number = isinstance(value, int | float) and not isinstance(value, bool)
        own_name = base.attribute_map.get(key, key)
        if key in parts and isinstance(value, dict):
            if key in TEXT_PARTS:
                check_values(parts[key], value, f"{prefix}.{key}")
            continue
        if own_name != key and own_name in settings:
            problem = f"this is another name for {own_name}. Remove one."
        elif re.search("dropout|pdrop|layerdrop", key) and is_number and not 0 <= value < 1:
            problem = f"it must be at least 0 and below 1, not {value}."
        elif is_number and _COUNT.fullmatch(key) and value < (least := _least(base, key)):
            problem = f"it must be at least {least}, not {value}."
        elif _ACTIVATION.fullmatch(key) and str(value) not in ACT2FN:
            problem = f"there is no activation {value}. {suggest(str(value), ACT2FN)}"
        elif key.endswith(("_eps", "_range", "_theta")) and is_number and not value > 0:
            problem = f"it must be above 0, not {value}."
        else:
            continue
        raise InputError(f"{prefix}.{key}: {problem}")


def unset_sizes(config: Any) -> str:
    """Return a sentence that names the sizes that have no value, which may be why a model fails."""
    stored = flatten(config.to_dict())
    unset = [key for key, value in stored.items() if value is None and _COUNT.fullmatch(key)]
    return f" These keys of its config have no value: {listing(unset, 8)}." if unset else ""


def require_effect(
    base: Any,
    settings: dict[str, Any],
    config_with: Callable[[dict[str, Any]], Any],
    meta_model: Any,
) -> None:
    """Refuse a key that changes nothing that the model's source code reads."""
    config = config_with(settings)
    stored = flatten(config.to_dict())
    words = _words_that_read(config, meta_model)
    for path, owner, value in _leaves(config, settings):
        key = path[-1]
        name = ".".join(path)
        if key in CALL_OPTIONS or key == "use_cache":
            continue
        if len(path) > 1 and key not in {*_nested_keys(base, path, owner), *words}:
            hint = suggest(key, _nested_keys(base, path, owner))
            raise InputError(
                f"model.config.{name}: {owner.model_type or path[-2]} has no such key. {hint}"
            )
        if key == "partial_rotary_factor" and value != 1 and not _rotates_in_part(meta_model):
            raise InputError(
                f"model.config.{name}: {config.model_type} always rotates the whole of each head. "
                "Remove the key."
            )
        if key in ("rope_parameters", "rope_scaling"):
            _check_rotary_keys(name, value)
        try:
            without = flatten(config_with(_without(settings, path)).to_dict())
        except Exception:  # Each config refuses in its own way, and so shows that the key matters.
            continue
        changed = [one for one in stored | without if stored.get(one) != without.get(one)]
        if any(_is_read(config, one, words) for one in changed):
            continue
        if changed or not _holds(owner, key, value):
            raise InputError(
                f"model.config.{name}: it would have no effect on this {config.model_type}"
                f"{_outcome(owner, key, value)}. Remove the key."
            )


def _rotates_in_part(meta_model: Any) -> bool:
    """The code that all architectures share reads the key too, but only to rescale a rotation."""
    classes = {type(module) for module in meta_model.modules()}
    own = (one for one in classes if one.__module__.startswith("transformers.models."))
    return any("partial_rotary_factor" in _words_in(Path(inspect.getfile(one))) for one in own)


def _least(base: Any, key: str) -> int:
    default = base.to_dict().get(base.attribute_map.get(key, key))
    if isinstance(default, int) and default < 1:
        return default
    return 0 if _MAY_BE_ZERO.fullmatch(key) and "per_tok" not in key else 1


def _leaves(config: Any, settings: Mapping[str, Any]) -> Iterator[tuple[list[str], Any, Any]]:
    """Yield each setting's path, the config that it belongs to, and its value."""
    parts = parts_of(config)
    for key, value in settings.items():
        if key in parts and isinstance(value, dict):
            for path, owner, leaf in _leaves(parts[key], value):
                yield [key, *path], owner, leaf
        else:
            yield [key], config, value


def _nested_keys(base: Any, path: list[str], owner: Any) -> set[str]:
    """Return the keys of the nested config `owner`, whose type the job may have chosen."""
    default = base
    for key in path[:-1]:
        default = getattr(default, key, None)
    if type(default) is not type(owner):
        default = type(owner)()
    return known_keys(default) | {"model_type"}


def _without(settings: dict[str, Any], path: list[str]) -> dict[str, Any]:
    rest = deepcopy(settings)
    owner = rest
    for key in path[:-1]:
        owner = owner[key]
    del owner[path[-1]]
    return rest


def _check_rotary_keys(name: str, parameters: Any) -> None:
    known = {*transformers.modeling_rope_utils.RopeParameters.__annotations__, "type"}
    known |= {"mscale", "mscale_all_dim", "truncate", "alpha", "max_position_embeddings"}
    for path in flatten(parameters or {}):
        key = path.rpartition(".")[2]
        if key not in known and not re.search("mrope|mscale|llama_4|attention|interleaved", key):
            raise InputError(
                f"model.config.{name}.{path}: there is no such key. {suggest(key, known)}"
            )


def _holds(config: Any, key: str, value: Any) -> bool:
    """Whether the config has that value, or has no key of that name to compare it with."""
    stored = config.to_dict()
    rotary = flatten(stored.get("rope_parameters") or {})
    if value is None or ("rope" in key and value in rotary.values()):
        return True
    if key in _ROTARY:
        return key != "rope_theta"
    own_name = config.attribute_map.get(key, key)
    if isinstance(value, dict):
        return True
    if own_name not in stored:
        return getattr(config, key, None) == value
    held = stored[own_name]
    return bool(held == value or (isinstance(held, list) and value in held))


def _outcome(config: Any, key: str, value: Any) -> str:
    held = config.to_dict().get(config.attribute_map.get(key, key), value)
    if held != value:
        return f", whose config replaces it with {held}"
    for derived in ("rope_parameters", "layer_types"):
        is_related = ("rope" in key) if derived == "rope_parameters" else ("layer" in key)
        if is_related and getattr(config, derived, None):
            return f", which goes by {derived}"
    return ""


def _is_read(config: Any, dotted_key: str, words: set[str]) -> bool:
    key, _, rest = dotted_key.partition(".")
    if rest and key in parts_of(config):
        return _is_read(getattr(config, key), rest, words)
    aliases = [alias for alias, own_name in config.attribute_map.items() if own_name == key]
    return not words.isdisjoint([key, key.lstrip("_"), *aliases])


def _words_that_read(config: Any, meta_model: Any) -> set[str]:
    """Return every word of the source code that could read a key once the config is made."""
    classes = {base for module in meta_model.modules() for base in type(module).__mro__}
    packages = ("transformers.models.", "orchestrator.")
    files = {Path(inspect.getfile(one)) for one in classes if one.__module__.startswith(packages)}
    files.update(Path(transformers.__file__).parent / name for name in _COMMON_MODULES)
    words = set[str]().union(*map(_words_in, files))
    for one in (config, *parts_of(config).values()):
        for member in vars(type(one)).values():
            if isinstance(member, property) and member.fget:
                words.update(member.fget.__code__.co_names)
    return words | {"per_layer_config", "forced_eos_token_id"}


@cache
def _words_in(file: Path) -> frozenset[str]:
    """Return the attributes and the quoted names in a source file."""
    if not file.is_file():
        return frozenset()
    return frozenset(re.findall(r'[."](\w+)', file.read_text("utf-8")))


@cache
def _optional_keys(config_class: type) -> frozenset[str]:
    folder = Path(inspect.getfile(config_class)).parent
    keys = set(_OPTIONAL_KEY.findall(inspect.getsource(config_class)))
    for file in folder.glob("modeling_*.py"):
        found = _OPTIONAL_KEY.finditer(file.read_text("utf-8"))
        keys.update(match[1] for match in found if not match[0].startswith("kwargs"))
    return frozenset(keys)
