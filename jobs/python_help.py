"""Prints Python's own help topics, a paragraph a line: real prose that needs no download."""

import sys
from pydoc_data.topics import topics


def paragraphs() -> list[str]:
    blocks = (block for topic in topics.values() for block in topic.split("\n\n"))
    lines = (" ".join(block.split()) for block in blocks)
    # Topics repeat each other, and headings, grammar and tables are not sentences.
    return list(
        dict.fromkeys(line for line in lines if line.endswith((".", ":")) and len(line) > 30)
    )


if __name__ == "__main__":
    sys.stdout.buffer.write("".join(f"{line}\n" for line in paragraphs()).encode())
