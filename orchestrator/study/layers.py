"""How a stage's keys lie over those that it inherits."""

from typing import Any

from orchestrator.job_file import ALTERNATIVES, Tree

# Each of these is one value, even where it is written as a mapping.
_WHOLE = ("data.train", "data.valid", "tokenizer", "task.verbalizer")


def merged(base: Tree, layer: Tree) -> Tree:
    """Deeply; but what the layer's own choices rule out is not inherited."""
    base, layer = _with_task_keys(base), _with_task_keys(layer)
    for key, ruled_out in (("task.type", "task"), ("model.architecture", "model.config")):
        kinds = [str(value_at(one, key) or "").lower() for one in (base, layer)]
        if all(kinds) and kinds[0] != kinds[1]:
            base = without(base, ruled_out)
    for pair in ALTERNATIVES:
        if given := {key for key in pair if value_at(layer, key) is not None}:
            others = [key for key in pair - given if value_at(base, key) is not None]
            base = without(base, *others, *["model.config"] * ("model.architecture" in others))
    if any(value_at(layer, key) for key in ("model.pretrained", "model.architecture")):
        base = without(base, "model.revision")
    if value_at(layer, "model.pretrained") is not None:
        base = without(base, "tokenizer")
    return _deeply(base, layer, "")


def value_at(tree: Any, key: str) -> Any:
    """None if the dotted key is not set."""
    for part in key.split("."):
        tree = tree.get(part) if isinstance(tree, dict) else None
    return tree


def without(tree: Tree, *keys: str, others: bool = False) -> Tree:
    """A copy that lacks those dotted keys; with `others`, their alternatives too."""
    pairs = (pair for pair in ALTERNATIVES if others and pair & set(keys))
    for key in set(keys).union(*pairs):
        first, _, rest = key.partition(".")
        if not rest:
            tree = {name: value for name, value in tree.items() if name != first}
        elif isinstance(tree.get(first), dict):
            tree = tree | {first: without(tree[first], rest)}
    return tree


def _with_task_keys(tree: Tree) -> Tree:
    return tree | {"task": {"type": tree["task"]}} if isinstance(tree.get("task"), str) else tree


def _deeply(base: Tree, layer: Tree, prefix: str) -> Tree:
    tree = dict(base)
    for key, value in layer.items():
        merges = isinstance(value, dict) and isinstance(base.get(key), dict)
        is_whole = not merges or f"{prefix}{key}" in _WHOLE
        tree[key] = value if is_whole else _deeply(base[key], value, f"{prefix}{key}.")
        if value is None and key in base:
            del tree[key]
    return tree
