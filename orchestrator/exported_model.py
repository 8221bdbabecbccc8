"""Whether a run's `model/` is still whole."""

from collections.abc import Mapping
from pathlib import Path

from orchestrator.tensor_files import is_complete
from pipelines.places import Place
from pipelines.storage import content_digest, read_json

MODEL_MARKER = "config.json"  # Without it, model/ does not count.
_CARD = "README.md"
_WEIGHTS = ".safetensors"


def listing_of(model: Place) -> dict[str, str]:
    """Return each file's name, with a digest if it holds weights. People edit the others."""
    files = (file for file in model.glob("**/*") if file.is_file() and file.name != _CARD)
    return {
        str(file.relative_to(model)): _digest(file)  # type: ignore[arg-type]
        for file in sorted(files)
    }


def listing_in_format_1(is_own_task: bool) -> dict[str, str]:
    """Return the files that such a run must have, as it did not list them."""
    stock = () if is_own_task else ("tokenizer.json", "tokenizer_config.json", "model.safetensors")
    return dict.fromkeys([MODEL_MARKER, "MLmodel", *stock], "")


def damaged_file(model: Place, listing: Mapping[str, str]) -> Place | None:
    """Return one of the listed files that is missing or damaged, if there is one."""
    for name, digest in listing.items():
        if not _is_whole(model / name, digest):
            return model / name
    return None


def _is_whole(file: Place, digest: str) -> bool:
    if not file.exists():
        # transformers splits large weights over several files.
        return not digest and (file.parent / f"{file.name}.index.json").exists()
    if file.suffix == _WEIGHTS:
        return is_complete(file) and _has_digest(file, digest)
    if file.suffix != ".json":
        return True
    try:
        read_json(file)
    except ValueError:
        return False
    return True


def _has_digest(file: Place, listed: str) -> bool:
    """Format 1 listed no digests, and a file in a store has none to compare."""
    return not listed or _digest(file) in ("", listed)


def _digest(file: Place) -> str:
    """A store checks its objects itself, and its digests change when they are copied."""
    is_local = isinstance(file, Path)
    return content_digest(file) if file.suffix == _WEIGHTS and is_local else ""
