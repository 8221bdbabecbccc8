"""Models and tokenizers on the Hugging Face hub, as folders on this machine."""

import glob
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from pipelines.errors import InputError, one_line
from pipelines.remote import Unreachable
from pipelines.retries import causes, http_status, may_pass, patiently

DESCRIPTIONS = ("*.json", "*.txt", "*.model", "*.spm", "*.jinja", "*.codes", "*.tiktoken")
"""The files of a model's config and its tokenizer."""

_WEIGHTS = {
    "model.safetensors": ("model.safetensors", "model-*-of-*.safetensors", "model.safetensors-*"),
    "pytorch_model.bin": ("pytorch_model.bin", "pytorch_model-*-of-*.bin"),
}
"""By the name of the whole, the files that may hold the weights. The first kind is preferred."""

# What transformers itself always downloads, and so leaves in the cache, if the model has them.
_ESSENTIALS = ("config.json", "tokenizer.json", "tokenizer_config.json")
_VOCABULARIES = ("tokenizer.json", "vocab*", "*.model", "*.spm", "*.tiktoken")
_ANSWER_SECONDS = 30


def snapshot(name: str, revision: str | None, key: str, *, weights: bool = False) -> Path:
    """Download the model's config and tokenizer. The folder is named after its commit.

    An outage is waited out, unless the hub's cache on this machine has all that is asked for.
    """
    request = _Request(name, revision, key, weights)
    if request.is_pinned and (folder := request.cached()):
        return folder

    def attempt() -> Path:
        try:
            return request.download()
        except Exception as error:
            if may_pass(error) and (folder := request.cached()):
                return folder
            raise

    try:
        return patiently(attempt, _server())
    except InputError:
        raise
    except Exception as error:  # the hub's client fails in many ways
        if not _is(error, "RevisionNotFoundError") and (folder := request.last_resort()):
            return folder
        raise request.explained(error) from None


def require_weights(name: str, revision: str | None, key: str) -> None:
    """Raise what `snapshot` would if this machine cannot get the weights, but download none."""
    from huggingface_hub import get_hf_file_metadata, hf_hub_url

    request = _Request(name, revision, key, weights=True)

    def ask() -> None:
        commit, files = request.listing()
        first = request.weights_among(files)[0]
        get_hf_file_metadata(hf_hub_url(name, first, revision=commit), timeout=_ANSWER_SECONDS)

    if request.last_resort():
        return
    try:
        patiently(ask, _server())
    except InputError:
        raise
    except Exception as error:
        raise request.explained(error) from None


@dataclass(frozen=True)
class _Request:
    name: str
    revision: str | None
    key: str
    weights: bool

    @property
    def is_pinned(self) -> bool:
        return bool(re.fullmatch(r"[0-9a-f]{40}", self.revision or ""))

    def listing(self) -> tuple[str, list[str]]:
        """Return the revision's commit, and the files at its top level."""
        from huggingface_hub import HfApi

        api = HfApi()
        info = api.model_info(self.name, revision=self.revision, timeout=_ANSWER_SECONDS)
        files = [file.rfilename for file in info.siblings or ()]
        files = files or api.list_repo_files(self.name, revision=info.sha)
        return str(info.sha), [file for file in files if "/" not in file]

    def weights_among(self, files: Sequence[str]) -> list[str]:
        for patterns in _WEIGHTS.values():
            if found := _matching(files, patterns):
                return found
        raise InputError(
            f"{self.key}: {self.name} has neither {' nor '.join(_WEIGHTS)} on the hub. "
            "Name a model whose weights transformers saved."
        )

    def download(self) -> Path:
        commit, files = self.listing()
        wanted = _matching(files, DESCRIPTIONS)
        if not wanted:
            raise InputError(
                f"{self.key}: {self.name} has no config or tokenizer on the hub. Name a model "
                "that transformers saved."
            )
        if self.weights:
            wanted += self.weights_among(files)
        folder = self._snapshot([glob.escape(file) for file in wanted])
        # When one of its own requests fails, the client hands back whatever the cache has.
        if folder.name != commit or not all((folder / file).exists() for file in wanted):
            raise ConnectionError("it stopped answering during the download")
        return folder

    def cached(self) -> Path | None:
        """Return the cache's folder, if it has a tokenizer and is known to lack nothing."""
        folder = self._from_cache(DESCRIPTIONS)
        return folder if folder and _has_vocabulary(folder) else None

    def last_resort(self) -> Path | None:
        """Return the cache's folder, if transformers could load from it offline."""
        return self._from_cache(_ESSENTIALS)

    def explained(self, error: Exception) -> Exception:
        from huggingface_hub import get_token

        at = f" at the revision {self.revision}" if self.revision else ""
        model = f"{self.key}: {self.name}"
        access = "Give this token access to it" if get_token() else "Set HF_TOKEN"
        if _is(error, "OfflineModeIsEnabled"):
            part = "its weights" if self.weights else "it"
            return InputError(
                f"{model}{at}: the hub's cache lacks {part}, and HF_HUB_OFFLINE is set. Unset that."
            )
        if _is(error, "GatedRepoError"):
            return InputError(f"{model} is gated. Accept its terms on the hub. {access}.")
        if _is(error, "RevisionNotFoundError"):
            return InputError(
                f"model.revision: {self.name} has no commit, branch or tag {self.revision}. "
                "Give one that it has, or remove the key."
            )
        if _is(error, "RepositoryNotFoundError"):
            return InputError(
                f"{model} is not a folder here, and the hub has no such model that you may see. "
                f"Check its name. If it is private: {access}."
            )
        *_, first_cause = causes(error)
        status = http_status(error)
        reason = f"it answered {status}" if status else one_line(first_cause)
        if may_pass(error):
            return Unreachable(
                f"{model} could not be downloaded from the hub: {reason}. Check the network and "
                "HF_ENDPOINT, or try again later."
            )
        if isinstance(error, OSError) and error.errno:  # of this machine's cache
            return error
        return InputError(
            f"{model}{at} could not be downloaded from the hub: {reason}. Check what the job "
            "names, and HF_TOKEN."
        )

    def _from_cache(self, patterns: Sequence[str]) -> Path | None:
        with suppress(OSError, ValueError):
            folder = self._snapshot(patterns, local_files_only=True)
            if self.weights and not _has_weights(folder):
                return None
            is_model = self.key.startswith("model")
            if (folder / "config.json").exists() if is_model else _has_vocabulary(folder):
                return folder
        return None

    def _snapshot(self, patterns: Sequence[str], **options: Any) -> Path:
        from huggingface_hub import snapshot_download

        options |= {"allow_patterns": list(patterns), "ignore_patterns": "*/*"}
        return Path(snapshot_download(self.name, revision=self.revision, **options))


def _server() -> str:
    from huggingface_hub import constants

    return f"The hub at {constants.ENDPOINT}"


def _matching(files: Sequence[str], patterns: Sequence[str]) -> list[str]:
    return [file for file in files if any(fnmatch(file, pattern) for pattern in patterns)]


def _has_vocabulary(folder: Path) -> bool:
    return bool(_matching([file.name for file in folder.iterdir()], _VOCABULARIES))


def _has_weights(folder: Path) -> bool:
    for whole in _WEIGHTS:
        if (folder / whole).exists():
            return True
        index = folder / f"{whole}.index.json"
        if index.exists():
            shards = set(json.loads(index.read_bytes())["weight_map"].values())
            if all((folder / shard).exists() for shard in shards):
                return True
    return False


def _is(error: Exception, kind: str) -> bool:
    """Return whether the error, or one that led to it, is of that class of the hub's client."""
    from huggingface_hub import errors

    return any(isinstance(cause, getattr(errors, kind)) for cause in causes(error))
