"""The base of every part of a job's spec."""

from types import UnionType
from typing import Any, Literal, Union, get_args, get_origin

from pydantic import BaseModel, ConfigDict, model_validator
from pydantic.fields import FieldInfo
from pydantic_core import PydanticCustomError

from pipelines.errors import suggest


def bad_key(key: str, problem: str) -> PydanticCustomError:
    """An error that a section's validator raises to blame one of its keys."""
    return PydanticCustomError("bad_key", "{problem}", {"key": key, "problem": problem})


class Section(BaseModel):
    """The text under each key is its entry in docs/jobs.md and in the JSON Schema."""

    model_config = ConfigDict(
        frozen=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        serialize_by_alias=True,
        use_attribute_docstrings=True,
    )

    @classmethod
    def known_keys(cls) -> dict[str, FieldInfo]:
        return {field.alias or name: field for name, field in cls.model_fields.items()}

    @model_validator(mode="before")
    @classmethod
    def _check_keys(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        checked, known = {}, cls.known_keys()
        for key, value in given.items():
            if key not in known:
                raise bad_key(str(key), f"unknown key. {suggest(str(key), known)}")
            allowed = leaves(known[key].annotation)
            # pydantic would take `true` for the number 1.
            if isinstance(value, bool) and bool not in allowed:
                raise bad_key(key, f"this key is not a switch, so it cannot be {value}.")
            if isinstance(value, str) and value.lower() in allowed:
                checked[key] = value.lower()
            elif value is not None:
                checked[key] = value
        return checked


def leaves(annotation: Any) -> list[Any]:
    """The types and literal values in a union."""
    if get_origin(annotation) not in (Union, UnionType, Literal):
        return [annotation]
    return [leaf for member in get_args(annotation) for leaf in leaves(member)]
