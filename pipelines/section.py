"""The base of every part of a job's spec."""

from types import UnionType
from typing import Any, Literal, Union, get_args, get_origin

from pydantic import BaseModel, ConfigDict, model_validator
from pydantic_core import PydanticCustomError

from pipelines.errors import suggest


def bad_key(key: str, problem: str) -> PydanticCustomError:
    """An error that a section's validator raises to blame one of its keys."""
    return PydanticCustomError("bad_key", "{problem}", {"key": key, "problem": problem})


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)

    @model_validator(mode="before")
    @classmethod
    def _check_keys(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        checked = {}
        for key, value in given.items():
            if key not in cls.model_fields:
                raise bad_key(str(key), f"unknown key. {suggest(str(key), cls.model_fields)}")
            allowed = _leaves(cls.model_fields[key].annotation)
            # pydantic would take `true` for the number 1.
            if isinstance(value, bool) and bool not in allowed:
                raise bad_key(key, f"this key is not a switch, so it cannot be {value}.")
            if isinstance(value, str) and value.lower() in allowed:
                checked[key] = value.lower()
            elif value is not None:
                checked[key] = value
        return checked


def _leaves(annotation: Any) -> list[Any]:
    """The types and literal values in a union."""
    if get_origin(annotation) not in (Union, UnionType, Literal):
        return [annotation]
    return [leaf for member in get_args(annotation) for leaf in _leaves(member)]
