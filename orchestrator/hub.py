"""Models and tokenizers on the Hugging Face hub, as folders on this machine."""

from pathlib import Path

from pipelines.errors import InputError, one_line

DESCRIPTIONS = ("*.json", "*.txt", "*.model", "*.spm", "*.jinja", "*.codes", "*.tiktoken")
"""The files of a model's config and its tokenizer."""


def snapshot(name: str, revision: str | None, key: str, *, weights: bool = False) -> Path:
    """Download the model's config and tokenizer. The folder is named after its commit."""
    from huggingface_hub import snapshot_download

    def download(*patterns: str) -> Path:
        folder = snapshot_download(
            name, revision=revision, allow_patterns=list(patterns), ignore_patterns="*/*"
        )
        return Path(folder)

    try:
        if not weights:
            return download(*DESCRIPTIONS)
        folder = download(*DESCRIPTIONS, "model*.safetensors")
        return folder if any(folder.glob("model*.safetensors")) else download("pytorch_model*.bin")
    except Exception as error:  # the hub's client fails in many ways
        raise InputError(f"{key}: {name} could not be loaded: {one_line(error)}.") from None
