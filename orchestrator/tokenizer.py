"""Opening whatever a job names as its tokenizer, as one that stock transformers can save."""

import json
import shutil
import tempfile
from collections.abc import Iterable, Mapping
from copy import deepcopy
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import tokenizers
import transformers

from orchestrator.spec import readable
from pipelines.errors import InputError, one_line
from pipelines.sources.compression import plain_name
from pipelines.sources.lines import TextFile
from pipelines.sources.signatures import refuse_pointer
from pipelines.tokenization import BERT_TOKENS, FAIRSEQ_TOKENS, Tokenizer
from pipelines.vocabularies import add_frame, for_synthetic, from_dictionary

StockTokenizer = Any  # transformers.PreTrainedTokenizerFast, which takes seconds to import

_ROLES = ("pad", "unk", "cls", "sep", "mask", "bos", "eos")
_LONE_FILES = ("tokenizer.json", "vocab.txt", "dict.txt", "*.model")
_SENTENCEPIECE_ENDINGS = (".model", ".spm")
_SENTENCEPIECE_PROBE = "The 12 cafés of this river's town, and the others."
_MAX_DEFINITION_BYTES = 256 << 20
_TARGET_FOLDER = "target_tokenizer"


@dataclass(frozen=True)
class TokenizerPair:
    """In a model's folder the source's lies where a lone tokenizer would."""

    source: StockTokenizer
    target: StockTokenizer

    @classmethod
    def of(cls, tokenizer: StockTokenizer) -> Self:
        return tokenizer if isinstance(tokenizer, cls) else cls(tokenizer, tokenizer)

    def get_vocab(self) -> dict[str, int]:
        """As a lone tokenizer's, for telling whether ids have changed."""
        sides = vars(self).items()
        return {f"{side} {token}": i for side, one in sides for token, i in one.get_vocab().items()}


def open_tokenizer(location: str, key: str = "tokenizer") -> StockTokenizer:
    """`location` is an absolute path, a URI or a hub name, and `key` is where the job gives it."""
    path = Path(location := readable(location, key))
    if not path.is_absolute():
        return _from_pretrained(location, key)
    if not path.exists():
        raise InputError(f"{key}: {path} does not exist. Check the path.")
    if (path / _TARGET_FOLDER).is_dir():
        return TokenizerPair(
            *(_from_pretrained(str(p), key) for p in (path, path / _TARGET_FOLDER))
        )
    if path.is_dir():
        if any((path / name).exists() for name in ("tokenizer_config.json", "config.json")):
            return _from_pretrained(location, key)
        for pattern in _LONE_FILES:
            if len(found := list(path.glob(pattern))) == 1:
                return open_tokenizer(str(found[0]), key)
        raise InputError(
            f"{key}: {path} holds no tokenizer.json, vocab.txt, dict.txt or single SentencePiece "
            "model. Name the tokenizer's file."
        )
    if path.suffix.lower() in _SENTENCEPIECE_ENDINGS:
        return _from_sentencepiece(path, key)
    if plain_name(path).suffix.lower() != ".json":
        return as_stock(from_dictionary(path))
    definition = TextFile(path).whole(_MAX_DEFINITION_BYTES, "Is it a tokenizer.json?")
    try:
        backend = tokenizers.Tokenizer.from_str(definition)
    except Exception as error:  # tokenizers raises nothing more specific
        raise InputError(
            f"{key}: {path} is not a whole tokenizer.json: {one_line(error)}. Copy it again."
        ) from None
    return as_stock(backend)


def as_stock(backend: tokenizers.Tokenizer) -> StockTokenizer:
    """A bare tokenizer does not say what its special tokens are for, so they are known by name."""
    families = [
        {role: token for role, token in family.items() if backend.token_to_id(token) is not None}
        for family in (BERT_TOKENS, FAIRSEQ_TOKENS, {"eos": "<|endoftext|>"})
    ]
    names = max(families, key=len)
    if {"cls", "sep"} <= names.keys() and not backend.num_special_tokens_to_add(False):
        add_frame(backend, names["cls"], names["sep"])
    roles = {f"{role}_token": token for role, token in names.items()}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **roles)


def synthetic_tokenizer(words: int) -> StockTokenizer:
    """No word is unknown, so that token serves as the mask, and every task has one size."""
    stock = as_stock(for_synthetic(words))
    stock.mask_token = stock.unk_token
    return stock


def without_closing(stock: StockTokenizer, opening: tuple[int, ...]) -> StockTokenizer:
    """A copy that only opens a text, as a prompt needs."""
    backend = deepcopy(stock.backend_tokenizer)
    tokens = stock.convert_ids_to_tokens(list(opening))
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        single=[*tokens, "$A"], special_tokens=list(zip(tokens, opening, strict=True))
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        chat_template=stock.chat_template,
        extra_special_tokens=stock.extra_special_tokens,
        split_special_tokens=stock.split_special_tokens,
        **stock.special_tokens_map,
    )


def save_tokenizer(tokenizer: StockTokenizer, folder: Path, settings: Mapping[str, Any]) -> None:
    if isinstance(tokenizer, TokenizerPair):
        save_tokenizer(tokenizer.target, folder / _TARGET_FOLDER, settings)
        tokenizer = tokenizer.source
    for key, value in settings.items():
        tokenizer.init_kwargs[key] = value
        setattr(tokenizer, key, value)
    tokenizer.save_pretrained(folder)


def require_exportable(tokenizer: StockTokenizer, architecture: str) -> None:
    """For a few architectures, AutoTokenizer puts a saved vocabulary under their own rules."""
    saved = TokenizerPair.of(tokenizer).source
    with tempfile.TemporaryDirectory() as folder:
        saved.save_pretrained(folder)
        Path(folder, "config.json").write_text(json.dumps({"model_type": architecture}))
        loaded = type(_from_pretrained(folder, "tokenizer"))
    if loaded not in (type(saved), transformers.PreTrainedTokenizerFast):
        raise InputError(
            f"tokenizer: beside a {architecture} model, transformers would load it as a "
            f"{loaded.__name__}, with other ids. Use that of a published {architecture} model, "
            "or another model.architecture."
        )


def for_data(stock: StockTokenizer) -> Tokenizer:
    ids = {role: getattr(stock, f"{role}_token_id") for role in _ROLES}
    roles = {role: token for role, token in ids.items() if token is not None}
    template = stock.chat_template or ""
    return replace(
        Tokenizer.of(stock.backend_tokenizer, roles),
        chat_template="\n".join(template.values()) if isinstance(template, dict) else template,
        splits_markers=bool(stock.split_special_tokens),
    )


def require_roles(tokenizer: Tokenizer, roles: Iterable[str], user: str) -> None:
    """The role "end" is filled by an end-of-text token, or else by a separator."""
    for role in roles:
        fillers = ["eos", "sep"] if role == "end" else [role]
        if tokenizer.roles.keys().isdisjoint(fillers):
            raise InputError(
                f"tokenizer: it has no {role} token, which {user} needs. "
                f"Use one with {BERT_TOKENS[fillers[-1]]} or {FAIRSEQ_TOKENS[fillers[-1]]}."
            )


def _from_sentencepiece(path: Path, key: str) -> StockTokenizer:
    """Convert a lone SentencePiece model, or refuse it if that changes its ids."""
    original = _open_sentencepiece(path, key)
    with tempfile.TemporaryDirectory() as folder:
        shutil.copyfile(path, Path(folder, "tokenizer.model"))
        backend = transformers.PreTrainedTokenizerFast.from_pretrained(folder).backend_tokenizer
    ids = backend.encode(_SENTENCEPIECE_PROBE, add_special_tokens=False).ids
    if ids != original.encode(_SENTENCEPIECE_PROBE):
        raise InputError(
            f"{key}: transformers converts {path} to a tokenizer with other ids. Name the folder "
            "of the model that it belongs to, or a tokenizer.json."
        )
    return as_stock(backend)


def _open_sentencepiece(path: Path, key: str) -> Any:
    import sentencepiece

    try:
        return sentencepiece.SentencePieceProcessor(str(path))
    except (RuntimeError, OSError):
        refuse_pointer(path, path.read_bytes())
        raise InputError(
            f"{key}: {path} is not a whole SentencePiece model. Copy it again; or, if it is "
            "another kind such as tiktoken's, use a tokenizer.json."
        ) from None


def _from_pretrained(location: str, key: str) -> StockTokenizer:
    try:
        stock = transformers.AutoTokenizer.from_pretrained(location, trust_remote_code=False)
    except Exception as error:  # the hub, the files and each tokenizer class fail in their own ways
        _name_a_damaged_file(Path(location), key)
        raise InputError(
            f"{key}: no tokenizer could be loaded from {location}: {one_line(error)}."
        ) from None
    # Given a model's folder with no tokenizer in it, transformers makes an empty one.
    if not stock.is_fast or len(stock) <= len(stock.all_special_ids):
        raise InputError(
            f"{key}: {location} has no tokenizer that the tokenizers library can run. "
            "Set tokenizer to a tokenizer.json or a vocab.txt."
        )
    return stock


def _name_a_damaged_file(folder: Path, key: str) -> None:
    """transformers names no file, and takes a damaged SentencePiece model for one of tiktoken's."""
    definition = folder / "tokenizer.json"
    if definition.is_file():
        open_tokenizer(str(definition), key)
        return
    for path in folder.glob("*.model"):
        _open_sentencepiece(path, key)
