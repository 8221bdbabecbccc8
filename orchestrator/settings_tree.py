"""A job's tree by dotted keys, in which a source goes by its number: `data.train.0.format`."""

from typing import Any

from orchestrator.job_file import Tree

_WHOLE_VALUES = ("task", "model.config")  # Their mappings have users' keys, such as labels.


def leaves(tree: Tree, section: str = "") -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, value in tree.items():
        key = f"{section}.{name}" if section else str(name)
        if key.startswith("data.") and _is_list_of_mappings(value):
            value = dict(enumerate(value))
        if isinstance(value, dict) and section not in _WHOLE_VALUES:
            found |= leaves(value, key)
        else:
            found[key] = value
    return found


def set_leaf(tree: Tree, key: str, value: Any) -> None:
    *sections, name = key.split(".")
    holder: Any = tree
    for section in sections:
        if isinstance(holder, list):
            holder = holder[int(section)]
        else:
            holder = holder.setdefault(section, {})
    holder[name] = value


def _is_list_of_mappings(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)
