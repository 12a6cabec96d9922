"""Canvas and block diffusion on a stock model, from their formulas: one example and one block at a time."""

import itertools
import math

import numpy as np
import torch
import transformers

from tests.reference import philox

MASKS, TIME, STRATUM, ROTATION, ANNEALING = 0, 2, 5, 6, 7


def load_stock(folder, rows=0):
    """With eager attention. A row that the folder lacks is the mean of the others."""
    config = transformers.AutoConfig.from_pretrained(folder)
    is_encoder = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
    auto = transformers.AutoModelForMaskedLM if is_encoder else transformers.AutoModelForCausalLM
    model = auto.from_pretrained(folder, attn_implementation="eager", dtype=torch.float32).eval()
    if rows > config.vocab_size:
        model.resize_token_embeddings(rows, mean_resizing=False)
        for table in (model.get_input_embeddings(), model.get_output_embeddings()):
            for weight in table.parameters():
                weight.data[-1] = weight.data[:-1].mean(0)
    return model


class Plain:
    def __init__(self, model, mask, shift=False, block_size=None):
        self.model, self.mask, self.shift, self.block_size = model, mask, shift, block_size

    @classmethod
    def like(cls, method):
        """The base model, with the settings of a `Diffusion`."""
        info, architecture = method.architecture.diffusion, method.architecture
        model = load_stock(architecture.folder, architecture.config.vocab_size)
        return cls(model, info.mask_token_id, info.shift, info.block_size)

    def log_p(self, ids, opened=None):
        """The distribution of each token of `ids`. `opened[q, k]` narrows what q sees."""
        ids, config = torch.as_tensor(np.array(ids)).long(), self.model.config
        is_encoder = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
        if is_encoder and not self.block_size:
            return self.model(ids[None]).logits[0].log_softmax(1)
        position = torch.arange(len(ids))
        block = position // (self.block_size or len(ids))
        sees = (block[None] <= block[:, None]) & (True if opened is None else opened)
        window = getattr(config, "sliding_window", None) or len(ids)
        distance = (position[None] - position[:, None]).abs()
        near = sees & (distance <= window if is_encoder else distance < window)
        masks = {"full_attention": sees, "sliding_attention": near}
        masks = {kind: torch.where(mask, 0.0, -1e9)[None, None] for kind, mask in masks.items()}
        has_kinds = "sliding_attention" in (getattr(config, "layer_types", None) or ())
        logits = self.model(
            inputs_embeds=self.model.get_input_embeddings()(ids[None]),
            attention_mask=masks if has_kinds else masks["sliding_attention"],
            position_ids=None if is_encoder else position[None],
        ).logits[0]
        return (logits.roll(1, 0) if self.shift else logits).log_softmax(1)

    def blocks(self, places):
        size = self.block_size or math.inf
        return [list(group) for _, group in itertools.groupby(places, lambda place: place // size)]

    def block_end(self, place, length):
        return min((place // self.block_size + 1) * self.block_size, length) if self.block_size else length

    def loss(self, ids, weights, opened=None):
        """The weighted cross-entropy of the masked tokens: those with a weight."""
        total = torch.zeros(())
        for places in self.blocks(np.flatnonzero(weights).tolist()):
            noised = np.array(ids[: self.block_end(places[0], len(ids))])
            noised[places] = self.mask
            log_p = self.log_p(noised, opened)
            total = total - sum(float(weights[place]) * log_p[place, ids[place]] for place in places)
        return total

    @torch.no_grad()
    def elbo(self, tokens):
        """Exactly, over every set of masks. A last block is filled with masks."""
        ids = [*tokens.ids.tolist(), *[self.mask] * (-len(tokens) % (self.block_size or 1))]
        total = 0.0
        for places in self.blocks(np.flatnonzero(tokens.answer).tolist()):
            n = len(places)
            for k in range(1, n + 1):
                share = math.factorial(k - 1) * math.factorial(n - k) / math.factorial(n)
                for masked in itertools.combinations(places, k):
                    total -= share * self.loss(ids, np.isin(np.arange(len(ids)), masked)).item()
        return total

    @torch.no_grad()
    def write(self, prompt, new, banned, ends=(), size=None, quota=1, rank="confidence", guidance=0.0):
        """Greedy decoding with no cache and no early stop. Returns the ids up to the first end token."""
        filler = -(len(prompt) + new) % (self.block_size or 1)
        ids, places = (
            np.array([*prompt, *[self.mask] * (new + filler)]),
            range(len(prompt), len(prompt) + new),
        )
        size = size or new
        blocks = (
            self.blocks(places)
            if self.block_size
            else [list(places[i : i + size]) for i in range(0, new, size)]
        )
        for waiting in blocks:
            while waiting:
                logits = self.log_p(ids[: self.block_end(waiting[0], len(ids))])
                if guidance:
                    without = self.log_p([*[self.mask] * len(prompt), *ids[len(prompt) : len(logits)]])
                    logits = without + (1 + guidance) * (logits - without)
                logits[:, banned] = -math.inf
                p = logits.softmax(1)
                top = p.topk(2).values
                scores = {
                    "confidence": top[:, 0],
                    "margin": top[:, 0] - top[:, 1],
                    "entropy": p.xlogy(p).sum(1),
                }[rank]
                for place in sorted(waiting, key=lambda place: -scores[place])[:quota]:
                    ids[place] = p[place].argmax()
                    waiting.remove(place)
        return list(itertools.takewhile(lambda token: token not in ends, ids[places].tolist()))


def step_loss(plain, examples, seed, step, anneal_steps=0):
    """The 1/t loss of a step, with stratified times."""

    def uniform(*counter):
        return philox(seed, step, *counter)[0] / 2**32

    count, total = len(examples), 0
    strata = np.argsort([uniform(slot, 0, STRATUM) for slot in range(count)])
    for slot, tokens in enumerate(examples):
        weights = np.zeros(len(tokens))
        for number, places in enumerate(plain.blocks(np.flatnonzero(tokens.answer).tolist())):
            stratum = (strata[slot] + philox(seed, step, 0, 2 * number, ROTATION)[0]) % count
            time = 0.001 + 0.999 * (stratum + uniform(slot, 2 * number, TIME)) / count
            weights[[place for place in places if uniform(slot, place, MASKS) < time]] = 1 / time
        opened, positions = None, range(len(tokens))
        if step < anneal_steps:
            rate = step / anneal_steps
            opened = torch.tensor(
                [
                    [k <= q or uniform(slot, q * 65536 + k, ANNEALING) < rate for k in positions]
                    for q in positions
                ]
            )
        total = total + plain.loss(tokens.ids, weights, opened)
    return total / sum(tokens.answer.sum() for tokens in examples)
