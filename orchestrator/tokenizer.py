"""Opening whatever a job names as its tokenizer, as one that stock transformers can save."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import tokenizers
import transformers

from pipelines.errors import InputError, one_line
from pipelines.sources.lines import read_whole
from pipelines.tokenization import BERT_TOKENS, FAIRSEQ_TOKENS, Tokenizer
from pipelines.vocabularies import add_frame, from_dictionary

StockTokenizer = Any  # transformers.PreTrainedTokenizerFast, which takes seconds to import

_ROLES = ("pad", "unk", "cls", "sep", "mask", "bos", "eos")
_DICTIONARIES = ("vocab.txt", "dict.txt")


def open_tokenizer(location: str, key: str = "tokenizer") -> StockTokenizer:
    """`location` is an absolute path or a hub name, and `key` is where the job gives it."""
    path = Path(location)
    if not path.is_absolute():
        return _from_pretrained(location, key)
    if not path.exists():
        raise InputError(f"{key}: {path} does not exist. Check the path.")
    if path.is_dir():
        if any((path / name).exists() for name in ("tokenizer_config.json", "config.json")):
            return _from_pretrained(location, key)
        for name in ("tokenizer.json", *_DICTIONARIES):
            if (path / name).exists():
                return open_tokenizer(str(path / name), key)
        raise InputError(f"{key}: {path} holds no tokenizer.json, vocab.txt or dict.txt.")
    if path.suffix.lower() != ".json":
        return as_stock(from_dictionary(path))
    definition = "\n".join(read_whole(path))
    try:
        backend = tokenizers.Tokenizer.from_str(definition)
    except Exception as error:  # tokenizers raises nothing more specific
        raise InputError(f"{key}: {path} is not a tokenizer.json: {one_line(error)}.") from None
    return as_stock(backend)


def as_stock(backend: tokenizers.Tokenizer) -> StockTokenizer:
    """A bare tokenizer does not say what its special tokens are for, so they are known by name."""
    families = [
        {role: token for role, token in family.items() if backend.token_to_id(token) is not None}
        for family in (BERT_TOKENS, FAIRSEQ_TOKENS)
    ]
    names = max(families, key=len)
    if {"cls", "sep"} <= names.keys() and not backend.num_special_tokens_to_add(False):
        add_frame(backend, names["cls"], names["sep"])
    roles = {f"{role}_token": token for role, token in names.items()}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **roles)


def for_data(stock: StockTokenizer) -> Tokenizer:
    ids = {role: getattr(stock, f"{role}_token_id") for role in _ROLES}
    return Tokenizer.of(stock.backend_tokenizer, {r: i for r, i in ids.items() if i is not None})


def require_roles(tokenizer: Tokenizer, roles: Iterable[str], user: str) -> None:
    for role in roles:
        if role not in tokenizer.roles:
            raise InputError(
                f"tokenizer: it has no {role} token, which {user} needs. "
                f"Use one with {BERT_TOKENS[role]} or {FAIRSEQ_TOKENS[role]}."
            )


def _from_pretrained(location: str, key: str) -> StockTokenizer:
    try:
        stock = transformers.AutoTokenizer.from_pretrained(location, trust_remote_code=False)
    except Exception as error:  # the hub, the files and each tokenizer class fail in their own ways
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
