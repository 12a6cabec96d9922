"""Turn prompts and texts with gaps into samples, and finished samples into text."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

import numpy as np

from dstrain.data.tokenizer import Tokenizer
from dstrain.methods.base import Generation, Request
from dstrain.methods.diffusion.sampling.sample import Sample
from dstrain.methods.diffusion.sampling.sampler import Sampler
from dstrain.methods.masked.decoding import show_masks
from dstrain.methods.templating.replies import ReplyReader

Gapped = Sequence[str | int]
"""A text in parts: given texts, and the number of tokens to write in each gap."""


@dataclass(frozen=True)
class Writer:
    """Runs a `Sampler` with one sample for each text or, for MBR, several."""

    sampler: Sampler
    tokenizer: Tokenizer
    reader: ReplyReader | None = None
    """For a model with a chat template: what takes the template's own text out of a response."""

    def respond(
        self, prompts: Sequence[np.ndarray], lengths: Sequence[int], request: Request
    ) -> list[Generation]:
        """Write at most `lengths[i]` tokens after each prompt's ids."""
        count, samples = self.sampler.decoding.mbr, self._samples(prompts, lengths, request.keys)
        steps: list[list[str]] = [[] for _ in samples]

        def after_step(index: int, sample: Sample) -> None:
            if self._has_ended(sample.settled):
                sample.stop()
            if request.keep_steps:
                steps[index].append(self._show(sample))
            if request.on_step and not sample.copy:
                request.on_step(index // count, self._show(sample))

        self.sampler.run(samples, request.batch_tokens, after_step)
        best = self._best([self._until_end(sample.settled) for sample in samples])
        return [replace(self._read(samples[index]), steps=tuple(steps[index])) for index in best]

    def continue_ids(
        self,
        prompts: Sequence[np.ndarray],
        length: int,
        request: Request,
        has_ended: Callable[[list[int]], bool],
    ) -> list[list[int]]:
        """Return the ids that `respond` writes. A sample also stops once its settled ids `has_ended`."""
        samples = self._samples(prompts, [length] * len(prompts), request.keys)

        def after_step(index: int, sample: Sample) -> None:
            if self._has_ended(settled := sample.settled) or has_ended(settled):
                sample.stop()

        self.sampler.run(samples, request.batch_tokens, after_step)
        written = [self._until_end(sample.settled) for sample in samples]
        return [written[index] for index in self._best(written)]

    def infill(
        self, texts: Sequence[Gapped], frame: tuple[list[int], list[int]], batch_tokens: int
    ) -> list[str]:
        """Fill in each text's gaps, and return the whole texts. `frame` has the ids around a text."""
        count, samples, bounds = self.sampler.decoding.mbr, [], []
        for key, parts in enumerate(texts):
            pieces = [frame[0], *(self._encode(part) for part in parts), frame[1]]
            lengths = list(map(len, pieces))
            masked = np.repeat([False, *(isinstance(part, int) for part in parts), False], lengths)
            ids = np.array([*itertools.chain(*pieces)])
            samples += [self.sampler.start(ids, masked, key, copy) for copy in range(count)]
            bounds.append(np.cumsum(lengths[:-1]).tolist())
        self.sampler.run(samples, batch_tokens)
        best = self._best([sample.settled for sample in samples])
        return [
            self._joined(*own) for own in zip(texts, bounds, (samples[index] for index in best), strict=True)
        ]

    def _samples(
        self, prompts: Sequence[np.ndarray], lengths: Sequence[int], keys: Sequence[int]
    ) -> list[Sample]:
        return [
            self.sampler.start(np.pad(ids, (0, length)), np.arange(len(ids) + length) >= len(ids), key, copy)
            for ids, length, key in zip(prompts, lengths, keys, strict=True)
            for copy in range(self.sampler.decoding.mbr)
        ]

    def _encode(self, part: str | int) -> list[int]:
        return [0] * part if isinstance(part, int) else self.tokenizer.encode([part])[0]

    def _best(self, written: list[list[int]]) -> list[int]:
        """Return the index of each text's best sample, given all the samples' tokens."""
        count = self.sampler.decoding.mbr
        return [
            first + most_typical(written[first : first + count]) for first in range(0, len(written), count)
        ]

    def _until_end(self, ids: list[int]) -> list[int]:
        return list(itertools.takewhile(lambda token: token not in self.sampler.model.end_token_ids, ids))

    def _has_ended(self, ids: list[int]) -> bool:
        text = self.sampler.model.end_text if self.sampler.may_end else None
        return len(self._until_end(ids)) < len(ids) or bool(text and text in self.tokenizer.decode(ids))

    def _read(self, sample: Sample) -> Generation:
        """Return a finished response."""
        if not self.reader or self.sampler.model.end_text:
            return Generation(self._show(sample))
        ids = self._until_end(sample.so_far)
        return self.reader.read(self.tokenizer.decode_with_spaces(ids, keep=self.reader.token_ids))

    def _show(self, sample: Sample) -> str:
        """Return a response's text so far, with its masks as far as the current block."""
        model = self.sampler.model
        text = show_masks(self.tokenizer, self._until_end(sample.so_far), model.mask_token_id)
        return text.partition(model.end_text)[0].strip() if model.end_text and self.sampler.may_end else text

    def _joined(self, parts: Gapped, bounds: list[int], sample: Sample) -> str:
        """Join the given parts, exactly as they came, with the text that each gap adds to all before it."""
        so_far, text = [self.tokenizer.decode_with_spaces(sample.ids[:end].tolist()) for end in bounds], ""
        for part, (before, after) in zip(parts, itertools.pairwise(so_far), strict=True):
            added = after[len(before) :]
            if isinstance(part, int):
                text += added.lstrip(" ") if text.endswith(" ") else added
            else:  # some tokenizers begin every text with a space, which keeps it apart from a gap
                text += " " * (bool(text) and added.startswith(" ") and not part[:1].isspace()) + part
        return text


def most_typical(samples: Sequence[Sequence[int]]) -> int:
    """Return the index of the sample with the best mean BLEU against the others: minimum Bayes risk.

    BLEU is taken over token ids, so it suits any script, and proteins too.

    Example:
        >>> most_typical([[1, 2, 9], [1, 2, 3], [7, 2, 3]])
        1
    """
    if len(samples) == 1:
        return 0
    from sacrebleu.metrics import BLEU

    bleu, texts = BLEU(tokenize="none", effective_order=True), [" ".join(map(str, ids)) for ids in samples]
    means = [
        fmean(bleu.sentence_score(text, [other]).score for other in texts[:index] + texts[index + 1 :])
        for index, text in enumerate(texts)
    ]
    return means.index(max(means))
