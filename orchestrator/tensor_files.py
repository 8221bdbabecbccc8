"""A quick test of whether a safetensors file is all there."""

import json

from pipelines.places import Place

_LENGTH_BYTES = 8
_MAX_HEADER_BYTES = 100_000_000  # the format's own limit


def is_complete(file: Place) -> bool:
    """Return whether the file is as long as its header says, without reading its tensors."""
    try:
        with file.open("rb") as stream:
            length = int.from_bytes(stream.read(_LENGTH_BYTES), "little")
            header = json.loads(stream.read(min(length, _MAX_HEADER_BYTES)))
        header.pop("__metadata__", None)
        end = max((tensor["data_offsets"][1] for tensor in header.values()), default=0)
        return bool(file.stat().st_size == _LENGTH_BYTES + length + end)
    except (FileNotFoundError, ValueError, LookupError, TypeError, AttributeError):
        return False
