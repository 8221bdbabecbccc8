"""How long an example a model takes, and making room for a longer one."""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any

from orchestrator.models.configs import text_configs
from orchestrator.models.encoders import first_position
from orchestrator.models.meta_model import shapes_of
from orchestrator.spec import Job, flatten
from pipelines.errors import InputError

_LIMITS = (
    "max_position_embeddings",
    "max_encoder_position_embeddings",
    "max_decoder_position_embeddings",
    "max_seq_len",
    "max_target_positions",
)


@dataclass(frozen=True)
class Positions:
    config: Any  # which has room for `data.max_length`
    count: int | None  # the longest example that the model takes, if it has a limit
    note: str | None = None
    sized: dict[str, int] = field(default_factory=dict)  # the keys of learned tables that grew


@dataclass(frozen=True)
class _Limit:
    path: str  # of the config that holds it, as in "text_config."
    key: str
    value: int


def fit_positions(config: Any, meta_model: Any, job: Job, build: Callable[[Any], Any]) -> Positions:
    """Raise the config's limits to `data.max_length`, or refuse that length.

    `build` makes the meta model of another config.
    """
    length = job.data.max_length
    offset = first_position(meta_model)
    limits = _limits(config)
    count = min((limit.value - offset for limit in limits), default=None)
    if count is None or length <= count:
        return Positions(config, count)

    too_low = [limit for limit in limits if limit.value - offset < length]
    grown = deepcopy(config)
    for limit in too_low:
        text = text_configs(grown)[limit.path]
        if not _scales_from_its_limit(text):
            setattr(text, limit.key, length + offset)
    refusal = f"data.max_length: {length} is beyond the model's {count} positions"
    given = _given_key(job, config, too_low)
    if shapes_of(build(grown)) == shapes_of(meta_model) and not _has_buckets(config):
        is_news = job.model.pretrained or given
        note = f"The model's {count:,} positions grow to {length:,}, for data.max_length."
        return Positions(grown, length, note if is_news else None)
    if job.model.pretrained or job.branch:
        raise InputError(f"{refusal}, and its weights were trained for that number. Lower it.")
    if given:
        raise InputError(f"{refusal}. Lower it, or remove model.config.{given}.")
    sized = {f"{limit.path}{limit.key}": length + offset for limit in too_low}
    return Positions(grown, length, sized=sized)


def _limits(config: Any) -> list[_Limit]:
    limits = []
    for path, text in text_configs(config).items():
        stored = text.to_dict()
        for key in dict.fromkeys(text.attribute_map.get(key, key) for key in _LIMITS):
            if isinstance(stored.get(key), int) and stored[key] > 0:
                limits.append(_Limit(path, key, stored[key]))
    return limits


def _given_key(job: Job, config: Any, limits: list[_Limit]) -> str | None:
    """Return the key of `model.config` that sets one of these limits, under any of its names."""
    for name in flatten(job.model.config):
        key = name.rpartition(".")[2]
        for limit in limits:
            if text_configs(config)[limit.path].attribute_map.get(key, key) == limit.key:
                return name
    return None


def _scales_from_its_limit(text: Any) -> bool:
    """These rotations stretch themselves past the limit, so a new limit would change them."""
    parameters = flatten(getattr(text, "rope_parameters", None) or {})
    return any(value in ("dynamic", "longrope") for value in parameters.values())


def _has_buckets(config: Any) -> bool:
    """DeBERTa divides the distances up to its limit among a fixed number of embeddings."""
    return getattr(config, "position_buckets", -1) > 0
