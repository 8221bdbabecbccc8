"""Pictures for MLflow. No text in them is read as a formula."""

from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from rich.text import Text

from orchestrator.terminal import MASK, TARGET

_BINS = 64
_COLUMNS, _LINES_EACH, _FONT_POINTS = 110, 5, 9
_COLOURS = {MASK: "#c2185b", TARGET: "#1b7f3b"}
_LABEL_CHARACTERS = 60


def lengths(sets: Mapping[str, Mapping[int, int]]) -> Figure:
    """From each data set's number of examples of each length."""
    figure = Figure((7, 3.6), layout="constrained")
    axes, longest = figure.subplots(), max(max(counts) for counts in sets.values())
    width = -(-longest // _BINS)
    edges = np.arange(0, longest + width, width) + 0.5
    for name, counts in sets.items():
        binned, _ = np.histogram(list(counts), edges, weights=list(counts.values()))
        label = f"{name}: {binned.sum():,} examples"
        axes.stairs(100 * binned / binned.sum(), edges, fill=True, alpha=0.5, label=label)
    axes.set(xlabel="tokens in an example", ylabel="% of the examples")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    return figure


def examples(shown: Sequence[Text]) -> Figure:
    """As `samestep inspect` shows them, each cut to a few lines."""
    lines = [line for one in shown for line in (*_wrapped(one)[:_LINES_EACH], [])]
    cell = _FONT_POINTS / 72 * np.array([0.602, 1.5])  # a character of DejaVu Sans Mono, in inches
    grid = np.array([_COLUMNS + 4, len(lines) + 1])
    figure = Figure(tuple(cell * grid), dpi=120)
    for row, line in enumerate(lines):
        for style, run in groupby(enumerate(line), lambda item: item[1][1]):
            columns, characters = zip(*((column, c) for column, (c, _) in run), strict=True)
            x, y = np.array([columns[0] + 2, len(lines) - row - 0.5]) / grid
            look: dict[str, Any] = {"color": _COLOURS.get(style, "#333333"), "size": _FONT_POINTS}
            figure.text(x, y, "".join(characters), family="monospace", parse_math=False, **look)
    return figure


def results(groups: Sequence[Mapping[str, Any]]) -> Figure:
    """A panel for each metric, with a row for each group of runs: their mean, and each one's."""
    panels: dict[tuple[str, str], list[Mapping[str, Any]]] = {}
    for group in groups:
        panels.setdefault((group["task"], group["metric"]), []).append(group)
    heights = [1 + 0.35 * len(rows) for rows in panels.values()]
    figure = Figure((8, min(sum(heights), 100)), layout="constrained")
    every = figure.subplots(len(panels), squeeze=False, height_ratios=heights)[:, 0]
    for axes, ((task, metric), rows) in zip(every, panels.items(), strict=True):
        for place, row in enumerate(rows):
            axes.plot(row["scores"], [place] * len(row["scores"]), "o", color="C0", alpha=0.5)
            axes.plot(row["mean"], place, "|", color="black", markersize=18)
        names = (f"{row['stage']} {row['setting']}".strip()[:_LABEL_CHARACTERS] for row in rows)
        axes.set_yticks(range(len(rows)), list(names), parse_math=False)
        axes.set_ylim(len(rows) - 0.5, -0.5)
        axes.set_xlabel(f"{task}: {metric} of each run, and the mean", parse_math=False)
        axes.spines[["top", "right"]].set_visible(False)
    return figure


def _wrapped(text: Text) -> list[list[tuple[str, str]]]:
    """Lines of characters, each with its style."""
    styles = [""] * len(text)
    for span in text.spans:
        styles[span.start : span.end] = [str(span.style)] * (span.end - span.start)
    lines: list[list[tuple[str, str]]] = [[]]
    for character, style in zip(text.plain, styles, strict=True):
        if character == "\n" or len(lines[-1]) == _COLUMNS:
            lines.append([])
        if character != "\n":
            lines[-1].append((character, style))
    return lines
