"""The base of every part of a job's spec."""

from typing import Any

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
        for key, value in given.items():
            if key not in cls.model_fields:
                raise bad_key(str(key), f"unknown key. {suggest(str(key), cls.model_fields)}")
            # pydantic would take `true` for the number 1.
            if isinstance(value, bool) and cls.model_fields[key].annotation not in (
                bool,
                bool | None,
            ):
                raise bad_key(key, f"this key is not a switch, so it cannot be {value}.")
        return {key: value for key, value in given.items() if value is not None}
