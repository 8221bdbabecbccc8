"""YAML 1.2, within limits that keep a small text from becoming a huge value."""

import io
from collections.abc import Mapping
from typing import Any

from ruamel.yaml import YAML, YAMLError, events
from ruamel.yaml.constructor import ConstructorError, SafeConstructor
from ruamel.yaml.error import MarkedYAMLError
from ruamel.yaml.nodes import ScalarNode

from pipelines.errors import InputError, one_line

MAX_DEPTH = 32
MAX_VALUES, MAX_CHARACTERS = 100_000, 4 << 20  # with each alias counted as what it stands for


class _PlainValues(SafeConstructor):
    """Only what JSON has too. A date is text, as in YAML 1.2's own schema."""

    yaml_constructors = {  # noqa: RUF012
        tag: SafeConstructor.construct_yaml_str if str(tag).endswith("timestamp") else construct
        for tag, construct in SafeConstructor.yaml_constructors.items()
        if not str(tag).endswith(("binary", "set", "omap", "pairs"))
    }

    def check_mapping_key(
        self, node: Any, key_node: Any, mapping: Any, key: Any, value: Any
    ) -> bool:
        if not isinstance(key_node, ScalarNode):
            raise ConstructorError(None, None, "a key is a word or a number", key_node.start_mark)
        return bool(super().check_mapping_key(node, key_node, mapping, key, value))


def parse_yaml(text: str, origin: str) -> Any:
    try:
        _require_limits(text, origin)
        yaml = YAML(typ="safe", pure=True)
        yaml.Constructor = _PlainValues
        return yaml.load(text)
    except MarkedYAMLError as error:
        place = f", line {error.problem_mark.line + 1}" if "\n" in text else ""
        problem = f"{origin}{place}: {one_line(error.problem)}"
    # A tag or a directive can make its constructors raise nearly anything.
    except (YAMLError, ValueError, TypeError, LookupError, AssertionError, OverflowError) as error:
        problem = f"{origin}: {one_line(error)}"
    raise InputError(f"{problem}. Fix the YAML; text with {{, * or : in it needs quotes.")


def dump_yaml(tree: Mapping[str, Any]) -> str:
    yaml, text = YAML(typ="safe", pure=True), io.StringIO()
    yaml.default_flow_style, yaml.width = False, 4096
    yaml.representer.sort_base_mapping_type_on_output = False
    yaml.dump(tree, text)
    return text.getvalue()


def _require_limits(text: str, origin: str) -> None:
    """From the parser's events, before any value is built."""
    values = characters = 0
    anchors: dict[str, tuple[int, int, int]] = {}  # the values, characters and depth of each
    opened: list[list[Any]] = []  # each one's anchor, the two counts before it, and its depth
    for event in YAML(typ="safe", pure=True).parse(text):
        size = (0, 0, 0)
        if isinstance(event, events.CollectionStartEvent):
            opened.append([event.anchor, values, characters, 0])
            anchors[event.anchor] = (0, 0, MAX_DEPTH + 1)  # An alias within it would have no end.
            size = (1, 0, 0)
        elif isinstance(event, events.CollectionEndEvent):
            anchor, values_before, characters_before, depth = opened.pop()
            anchors[anchor] = (values - values_before, characters - characters_before, depth + 1)
            size = (0, 0, depth + 1)
        elif isinstance(event, events.ScalarEvent):
            size = anchors[event.anchor] = (1, len(event.value), 0)
        elif isinstance(event, events.AliasEvent):
            size = anchors.get(event.anchor, size)
        values, characters = values + size[0], characters + size[1]
        if opened:
            opened[-1][3] = max(opened[-1][3], size[2])
        if len(opened) + size[2] > MAX_DEPTH:
            problem = f"it is nested over {MAX_DEPTH} levels deep"
        elif values > MAX_VALUES or characters > MAX_CHARACTERS:
            limits = f"{MAX_VALUES:,} values or {MAX_CHARACTERS >> 20} MiB"
            problem = f"with its aliases written out, it has over {limits}"
        else:
            continue
        raise InputError(f"{origin}, line {event.start_mark.line + 1}: {problem}. Make it simpler.")
