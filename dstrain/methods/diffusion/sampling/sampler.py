"""The sampler of canvas and block models, and of infilling: it runs the network on a batch of `Sample`s.

Each sample goes through its own blocks at its own pace, and leaves the batch once it is finished. A random
draw is keyed on the seed, the sample's key, its own count of steps and the position, not on the batch.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.distributed as dist

from dstrain.data.bin_packing import runs_within
from dstrain.distributed.devices import to_device
from dstrain.methods.diffusion.passes import Denoiser
from dstrain.methods.diffusion.sampling.proposals import Masks, Ranking, draw_masks, propose
from dstrain.methods.diffusion.sampling.sample import Sample, plan_blocks
from dstrain.methods.diffusion.settings import DiffusionDecoding
from dstrain.models.attention.blocks import BlockAttention
from dstrain.models.attention.kv_cache import KvCache
from dstrain.models.attention.packed import Attention
from dstrain.models.attention.packing import Packing
from dstrain.models.choosing import TokenChooser
from dstrain.models.hf.export_info import DiffusionInfo
from dstrain.models.masked import EncoderPass, pack


@dataclass(frozen=True)
class Sampler:
    """Fills in masks with `network`, which was trained as `model` says."""

    network: Denoiser
    model: DiffusionInfo
    decoding: DiffusionDecoding
    ranking: Ranking
    may_end: bool
    """Whether end tokens may be written."""
    writable: frozenset[int] = frozenset()
    """The other special tokens that may be written, such as those that a template puts within a reply."""

    @property
    def copies(self) -> int:
        """How often each sample goes through the network in a step: twice with guidance."""
        return 2 if self.decoding.guidance else 1

    def start(self, ids: np.ndarray, masked: np.ndarray, key: int, copy: int) -> Sample:
        """Return a sample that is to fill in the `masked` positions of `ids`."""
        if self.model.block_size:  # its last block is whole in training, so it is filled with masks that stay
            whole = len(ids) + -len(ids) % self._block_size
            filler = (0, min(whole, self.network.architecture.max_length or whole) - len(ids))
            ids, masked = (
                np.pad(ids, filler, constant_values=self.model.mask_token_id),
                np.pad(masked, filler),
            )
        blocks = plan_blocks(
            masked, self._block_size, self.decoding.steps, on_grid=bool(self.model.block_size)
        )
        return Sample(np.where(masked, self.model.mask_token_id, ids), masked, blocks, key, copy)

    def run(
        self,
        samples: Sequence[Sample],
        batch_tokens: int,
        after_step: Callable[[int, Sample], None] = lambda index, sample: None,
    ) -> None:
        """Finish all the samples. `after_step` gets each one's index and the sample, which it may stop."""
        for batch in runs_within([len(sample.ids) * self.copies for sample in samples], batch_tokens):
            for index, sample in self._steps(samples[batch]):
                after_step(batch.start + index, sample)

    def _steps(self, samples: Sequence[Sample]) -> Iterator[tuple[int, Sample]]:
        """Run one batch, and after each pass yield every sample that was in it, with its index."""
        chooser = TokenChooser(self.network, [sample.ids for sample in samples], self._banned())
        cache = None if self._cache == "none" else KvCache(max(len(sample.ids) for sample in samples))
        active = dict(enumerate(samples))
        while active:
            self._step(list(active.values()), list(active), chooser, cache)
            yield from active.items()
            goes_on = [bool(sample.blocks) for sample in active.values()]
            active = dict(itertools.compress(active.items(), goes_on))
            if cache and not all(goes_on):
                cache.keep(to_device(np.flatnonzero(goes_on * self.copies), self.network.device))

    @property
    def _block_size(self) -> int:
        return self.decoding.block_size or self.model.block_size or 0

    @property
    def _cache(self) -> str:
        return self.decoding.kv_cache or ("block" if self.model.block_size else "none")

    def _banned(self) -> list[int]:
        tokenizer, rows = self.network.architecture.tokenizer, self.network.architecture.config.vocab_size
        ends = set(self.model.end_token_ids)
        special = {*(tokenizer.special_ids - self.writable), *range(len(tokenizer.stock), rows), *ends}
        return sorted((special - ends if self.may_end else special) | {self.model.mask_token_id})

    def _step(
        self, samples: list[Sample], prompts: list[int], chooser: TokenChooser, cache: KvCache | None
    ) -> None:
        places = [sample.masks for sample in samples]
        [hidden] = self.network.encode_together(self._pass(samples, places, cache))
        masks = self._masks(samples, prompts, places)
        proposed = propose(chooser, hidden, masks, self.decoding, self.ranking)
        table = torch.stack([part.double() for part in proposed])
        if self.network.is_sharded:  # these decide the number of passes, and ranks may round differently
            dist.broadcast(table, 0)
        ids, confidence, ranks = table.cpu().numpy()
        sure = confidence >= (np.inf if self.decoding.threshold is None else self.decoding.threshold)
        if self.decoding.end_tokens == "last":
            is_end = np.isin(ids, self.model.end_token_ids)
            ranks, sure = np.where(is_end, -np.inf, ranks), sure & ~is_end
        cuts = np.cumsum([len(own) for own in places])[:-1]
        for sample, *own in zip(samples, *(np.split(part, cuts) for part in (ids, ranks, sure)), strict=True):
            sample.reveal(*own)

    def _stretch(self, sample: Sample) -> tuple[int, int]:
        """Return the positions, as start and end, that this step runs. The cache has the others."""
        block, opens = sample.blocks[0], sample.step_in_block == 0
        end = block.end if self.model.block_size else len(sample.ids)
        if self._cache == "none":
            return 0, end
        if opens:  # the block before was last run with masks in it, so the exact cache needs it once more
            return (sample.previous_start if self._cache == "block" else 0), end
        return max(block.start - self.model.shift, 0), block.end if self._cache == "dual" else end

    def _pass(self, samples: list[Sample], places: list[np.ndarray], cache: KvCache | None) -> EncoderPass:
        """Return the pass whose states predict `places`: given the prompts and, for guidance, without."""
        texts = [sample.ids for sample in samples]
        if self.decoding.guidance:
            texts += [np.where(sample.written, sample.ids, self.model.mask_token_id) for sample in samples]
        stretches = list(map(self._stretch, samples)) * self.copies
        spans = [text[start:end] for text, (start, end) in zip(texts, stretches, strict=True)]
        ids, packing = pack(spans, self.network.device)
        starts = np.array([start for start, _ in stretches])
        positions = packing.position + starts[packing.span]
        origins = packing.bounds[:-1] - starts - self.model.shift
        wanted = np.concatenate([own + at for own, at in zip(places * self.copies, origins, strict=True)])
        attention = self._attention(packing, positions, np.array(list(map(len, texts))), cache)
        return EncoderPass(
            ids,
            packing,
            attention,
            wanted=to_device(wanted, ids.device),
            positions=positions if cache else None,
        )

    def _attention(
        self, packing: Packing, positions: np.ndarray, lengths: np.ndarray, cache: KvCache | None
    ) -> Attention | None:
        size, ends = self._block_size, lengths[packing.span]
        if not self.model.block_size:
            return cache.attention(packing, positions, ends) if cache else None
        if cache:
            return cache.attention(packing, positions, np.minimum(ends, (positions // size + 1) * size))
        return BlockAttention(packing, positions, packing.lengths, size)

    def _masks(self, samples: list[Sample], prompts: list[int], places: list[np.ndarray]) -> Masks:
        own = np.column_stack([prompts, [(sample.step, sample.key, sample.copy) for sample in samples]])
        prompt, step, key, copy = torch.from_numpy(own.repeat(list(map(len, places)), axis=0)).unbind(1)
        positions = torch.from_numpy(np.concatenate(places))
        return draw_masks(self.decoding.seed, prompt, positions, step, key, copy, self.network.device)
