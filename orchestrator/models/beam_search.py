"""Beam search over many sentences at once, each of which ends as it would alone."""

from dataclasses import dataclass
from itertools import count
from typing import Protocol

import torch


class Decoding(Protocol):
    """A decoder's state. It begins with a row for each sentence."""

    def step(self, tokens: torch.Tensor) -> torch.Tensor:
        """Takes a token for each row, and gives the logits of the next [rows, vocabulary]."""

    def keep(self, rows: torch.Tensor) -> None:
        """Goes on with these rows, which may repeat."""


@dataclass(frozen=True)
class BeamSearch:
    """As in fairseq, a sentence is done once `beam` of its hypotheses have ended. The best is that
    with the highest log probability over its length, end included, to the `length_penalty`."""

    beam: int
    length_penalty: float
    start: tuple[int, ...]
    end: int
    size: int  # Ids from here on are no tokens, though the model may have logits for them.
    banned: tuple[int, ...]

    def run(self, decoding: Decoding, limits: torch.Tensor) -> list[list[int]]:
        """For each sentence up to its limit of ids, without the start and the end."""
        ended: list[list[tuple[float, list[int]]]] = [[] for _ in limits]
        sentences = torch.arange(len(limits), device=limits.device)  # those still going
        scores = torch.zeros(len(limits), 1, device=limits.device)  # [sentences, hypotheses]
        written = limits.new_zeros(len(limits), 0)  # [sentences * hypotheses, length]
        for token in self.start:
            logits = decoding.step(torch.full_like(sentences, token))

        for length in count(1):
            best, parents, words = self._candidates(scores, logits)
            is_last = (limits[sentences] <= length)[:, None]
            ends = (words == self.end) | is_last
            for row, rank in (ends & best.isfinite())[:, : self.beam].nonzero().tolist():
                ids = [*written[parents[row, rank]].tolist(), int(words[row, rank])]
                merit = best[row, rank].item() / length**self.length_penalty
                ended[sentences[row]].append((merit, ids[:-1] if ids[-1] == self.end else ids))

            is_open = [len(ended[sentence]) < self.beam for sentence in sentences.tolist()]
            going = is_last.new_tensor(is_open) & ~is_last[:, 0]
            if not going.any():
                break
            ranks = ends[going].int().argsort(dim=1, stable=True)[:, : self.beam]
            scores = best.masked_fill(ends, -torch.inf)[going].gather(1, ranks)
            rows, tokens = (each[going].gather(1, ranks).flatten() for each in (parents, words))
            sentences, written = sentences[going], torch.cat([written[rows], tokens[:, None]], 1)
            decoding.keep(rows)
            logits = decoding.step(tokens)
        return [max(hypotheses, default=(0, []))[1] for hypotheses in ended]

    def _candidates(self, scores: torch.Tensor, logits: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """The score, row and word of each sentence's best, enough to leave a beam that goes on."""
        words = logits.log_softmax(1, torch.float32)[:, : self.size]
        words[:, list(self.banned)] = -torch.inf
        totals = (scores[..., None] + words.unflatten(0, scores.shape)).flatten(1)
        best, places = totals.topk(min(2 * self.beam, totals.shape[1]))  # [sentences, candidates]
        firsts = torch.arange(0, len(logits), scores.shape[1], device=logits.device)
        return best, firsts[:, None] + places // self.size, places % self.size
