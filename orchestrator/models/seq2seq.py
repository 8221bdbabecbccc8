"""A stock encoder-decoder."""

from contextlib import AbstractContextManager
from inspect import signature
from typing import Any

import numpy as np
import torch

from orchestrator.models.decoders import Decoder, Sequences
from pipelines.ragged import Ragged
from pipelines.tokenization import Tokenizer

_TWO_SIZES = ("lstm", "marian")  # The others have one size of vocabulary for both sides.


def vocabulary_settings(architecture: str, source: Tokenizer, target: Tokenizer) -> dict[str, Any]:
    """For a fresh model's config. Its special ids are the target's, as its decoder uses them."""
    pad, is_joint = target.roles["pad"], source.digest == target.digest
    start = (*target.opening, pad)[0]
    settings = {
        "pad_token_id": pad,
        "bos_token_id": start,
        "decoder_start_token_id": start,
        "eos_token_id": target.end,
        "forced_eos_token_id": None,
    }
    if architecture not in _TWO_SIZES:
        untied = {} if is_joint else {"tie_word_embeddings": False}
        return settings | untied | {"vocab_size": max(source.size, target.size)}
    settings |= {"vocab_size": source.size, "decoder_vocab_size": target.size}
    if architecture == "marian":  # Its encoder's table must have a row for the padding id too.
        settings |= {"vocab_size": max(source.size, pad + 1)}
        settings |= {"share_encoder_decoder_embeddings": is_joint}
    return settings


class Seq2Seq(Decoder):
    unpadded = ("bart", "marian", "mbart", "pegasus")

    def run_packed(self, batch: Sequences) -> None:
        assert batch.source is not None
        memory = self._encode_packed(batch.source)
        with self._numbering(self.stock.get_decoder(), batch.ids):
            self.stock(
                encoder_outputs=(memory,),
                decoder_input_ids=self.tensor(batch.ids.values[None]),
                examples=self.packing(batch.ids.offsets),
                sources=self.packing(batch.source.offsets),
                use_cache=False,
            )

    def run_padded(self, batch: Sequences) -> torch.Tensor:
        assert batch.source is not None
        (source, source_mask), (ids, mask) = self.pad(batch.source), self.pad(batch.ids)
        return self.stock(
            input_ids=source,
            attention_mask=source_mask,
            decoder_input_ids=ids,
            decoder_attention_mask=mask,
            use_cache=False,
        ).logits

    def choose_path(self, source: Tokenizer, target: Tokenizer, max_length: int) -> str:
        if source.digest != target.digest:
            # torch never trains the row of the padding id, which in the source may be a word.
            self.stock.get_encoder().get_input_embeddings().padding_idx = None
        ids = self.probe_examples(target, max_length)
        sources = self.probe_examples(source, max_length).take(np.array([3, 1, 2, 0]))
        note = self.choose_path_on(Sequences(ids, ids, sources))
        with self.trying(), self.as_stock():
            self._try_search(sources.take(slice(2)), ids.values[:2])
        return note

    def decoding(self, source: Ragged) -> "_Decoding":
        """Within `as_stock`."""
        return _Decoding(self.stock, *self.pad(source))

    def _try_search(self, sources: Ragged, tokens: np.ndarray) -> None:
        """Take two steps as a beam search would, which otherwise runs first at an evaluation."""
        decoding = self.decoding(sources)
        decoding.step(self.tensor(tokens))
        decoding.keep(self.tensor(np.array([1, 1])))
        decoding.step(self.tensor(tokens))

    def _encode_packed(self, source: Ragged) -> torch.Tensor:
        """[1, tokens, width]. Sorted, sources of equal length share a call of attention."""
        order = np.argsort(-source.lengths, kind="stable")
        places = source.with_values(np.arange(len(source.values))).take(order)
        with self._numbering(encoder := self.stock.get_encoder(), places):
            ids = self.tensor(source.values[places.values][None])
            states = encoder(input_ids=ids, examples=self.packing(places.offsets))[0]
        return states.index_select(1, self.tensor(np.argsort(places.values)))

    def _numbering(self, stack: Any, ids: Ragged) -> AbstractContextManager[Any]:
        """These encoders and decoders take no position ids, but their tables of positions do."""
        positions = {"position_ids": self.tensor(ids.positions)}
        return stack.embed_positions.register_forward_pre_hook(
            lambda _, inputs, keywords: (inputs, keywords | positions), with_kwargs=True
        )


class _Decoding:
    def __init__(self, stock: Any, ids: torch.Tensor, mask: torch.Tensor) -> None:
        self._stock, self._mask, self._cache = stock, mask, None
        encoded = stock.get_encoder()(input_ids=ids, attention_mask=mask)
        self._memory = encoded[0]
        self._encoder_output = type(encoded)
        self._sources = torch.arange(len(ids), device=ids.device)  # of each row
        # The name changed within the releases of transformers that we support.
        is_new = "cache" in signature(stock.forward).parameters
        self._cache_key = "cache" if is_new else "past_key_values"

    def step(self, tokens: torch.Tensor) -> torch.Tensor:
        output = self._stock(
            encoder_outputs=self._encoder_output(last_hidden_state=self._memory),
            attention_mask=self._mask,
            decoder_input_ids=tokens[:, None],
            use_cache=True,
            **{self._cache_key: self._cache},
        )
        self._cache = output[self._cache_key]
        return output.logits[:, 0]

    def keep(self, rows: torch.Tensor) -> None:
        cache: Any = self._cache
        cache.self_attention_cache.reorder_cache(rows)
        # The beams of a sentence share its source, so most steps need not copy that.
        if not torch.equal(sources := self._sources[rows], self._sources):
            cache.cross_attention_cache.reorder_cache(rows)
            self._sources, self._memory, self._mask = sources, self._memory[rows], self._mask[rows]
