"""The data's statistics, as `check` and `prepare` print them."""

import json
from collections.abc import Mapping
from typing import Any

from orchestrator.spec import Job
from orchestrator.terminal import aligned, printable


def print_statistics(spec: object, data: Mapping[str, Any], as_json: bool) -> None:
    """`data` is by data set; for a study, by stage and then by data set."""
    if as_json:
        print(json.dumps(data, indent=2))
    elif isinstance(spec, Job):
        print(_tables(data))
    else:
        print("\n\n".join(f"{printable(name)}\n{_tables(sets)}" for name, sets in data.items()))


def _tables(data: Mapping[str, Any]) -> str:
    rows = [["", *data]]
    entries = (entry for split in data.values() for entry in split.items())
    for name in dict.fromkeys(name for name, value in entries if isinstance(value, int | float)):
        style = ".3%" if name.endswith("rate") else ","
        rows.append([name, *(f"{split.get(name, 0):{style}}" for split in data.values())])
    if not (sources := data["train"].get("sources")):
        return aligned(rows)
    parts = [
        [name, f"{one['tokens']:,}", f"{one['share']:.1%}", f"{one['epochs']:,.2f}"]
        for name, one in sources.items()
    ]
    return f"{aligned(rows)}\n\n{aligned([['source', 'tokens', 'share', 'epochs'], *parts])}"
