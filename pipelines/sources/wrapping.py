"""Telling hard-wrapped prose, whose lines are no records, from text with a record a line."""

import re
from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from pipelines.sources.lines import TextFile
from pipelines.sources.records import File

_SAMPLE_FILES = 8
_SAMPLE_CHARACTERS = 1 << 18
_WIDTHS = range(30, 133)  # at which editors and typesetters wrap
_LEAST_WRAPPED_LINES = 8
_LONGEST_PARAGRAPH = 100  # lines, on average
_SLACK = 0.85  # People and programs do not fill every line to the same width.
_SENTENCE_END = re.compile(r"[.!?\u3002][\W_]*$")


def is_hard_wrapped(files: Sequence[File]) -> bool:
    """Return whether most of a few of these plain text files are paragraphs of wrapped lines."""
    if files[0].format != "text":
        return False
    sample = _sample(files)
    wrapped_bytes = sum(file.size for file in sample if _is_wrapped(_first_lines(file)))
    return wrapped_bytes > sum(file.size for file in sample) / 2


def lacks_paragraphs(files: Sequence[File]) -> File | None:
    """Return one of a few of these files that has many lines and no blank one."""
    for file in _sample(files):
        lines = _first_lines(file)
        if len(lines) > _LONGEST_PARAGRAPH and all(lines):
            return file
    return None


def _sample(files: Sequence[File]) -> Sequence[File]:
    return files[:: -(-len(files) // _SAMPLE_FILES)]


def _first_lines(file: File) -> list[str]:
    return [line.rstrip() for line in TextFile.of(file).first_lines(_SAMPLE_CHARACTERS)]


def _is_wrapped(lines: list[str]) -> bool:
    """A wrapped line stops in mid-sentence, where the next word would not have fitted."""
    neighbours = [(line, following) for line, following in pairwise(lines) if line and following]
    lengths = [len(line) for line in lines if line]
    paragraphs = len(lengths) - len(neighbours)
    if not neighbours or len(lengths) > _LONGEST_PARAGRAPH * paragraphs:
        return False
    width = int(np.quantile(lengths, 0.95))
    wrapped = 0
    for line, following in neighbours:
        is_full = len(line) + 1 + len(following.split()[0]) > _SLACK * width
        wrapped += is_full and not _SENTENCE_END.search(line[-8:])
    is_common = wrapped >= max(_LEAST_WRAPPED_LINES, len(neighbours) / 2, len(lengths) / 4)
    return is_common and width in _WIDTHS and paragraphs > 1
