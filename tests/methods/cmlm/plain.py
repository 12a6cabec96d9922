"""Instruct-XMLR on a stock transformers model, one unpacked example at a time, as the paper states it."""

import numpy as np
import torch
import torch.nn.functional as F

from dstrain.data.batches import MicroBatch
from dstrain.data.tokens import Role


def mixed_pass(model, source, target):
    """The last states and the logits of source and target together."""
    config, size = model.config, len(source) + len(target)
    follows_pad = hasattr(model.base_model.embeddings, "create_position_ids_from_input_ids")  # as in RoBERTa
    first = config.pad_token_id + 1 if follows_pad else 0
    positions = first + torch.cat([torch.arange(len(source)), torch.arange(len(target))])
    allowed = torch.ones(size, size, dtype=torch.bool)
    allowed[: len(source), len(source) :] = False
    mask = allowed[None, None]
    if config.model_type == "modernbert":
        near = (torch.arange(size)[:, None] - torch.arange(size)).abs() <= config.local_attention // 2
        mask = {"full_attention": mask, "sliding_attention": mask & near}
    inputs = {"input_ids": torch.tensor([[*source, *target]])}
    if config.model_type == "esm":  # its token dropout counts each side's masks alone
        sides = [model.esm.embeddings(torch.tensor([side])) for side in (source, target)]
        inputs = {"inputs_embeds": torch.cat(sides, dim=1)}
    states = []
    with model.base_model.register_forward_hook(lambda _, __, output: states.append(output[0][0])):
        logits = model(**inputs, position_ids=positions[None], attention_mask=mask).logits[0]
    return states[0], logits


def step_loss(model, length_head, spec, step, weigh=lambda example: example.roles == Role.RESPONSE):
    method, examples = spec.method, [spec.train[index] for index in spec.order.examples(step)]
    token_sum = length_sum = count = 0
    for slot, example in enumerate(examples):
        masked = method.masked(MicroBatch([example], [slot], spec.config.train.seed, step))
        cut = example.count(Role.PROMPT) + 2
        noised = np.where(masked, method.layout.markers.mask, example.ids).tolist()
        states, logits = mixed_pass(model, noised[:cut], noised[cut:])
        targets = torch.tensor(example.ids[masked], dtype=torch.int64)
        losses = F.cross_entropy(logits[masked], targets, label_smoothing=0.1, reduction="none")
        token_sum += (losses * torch.tensor(weigh(example)[masked]).float()).sum()
        length_sum += F.cross_entropy(length_head @ states[:cut].mean(0), torch.tensor(len(example) - cut))
        count += int((masked & (example.roles == Role.RESPONSE)).sum())
    return token_sum / count + 0.1 * length_sum / len(examples)


def mask_predict(model, source, length, steps, markers, pad_id):
    """The response's ids after each step. Every step reads the source again."""
    ids, scores, history = torch.full((length,), markers.mask), torch.zeros(length), []
    for step in range(1, steps + 1):
        _, logits = mixed_pass(model, source, [markers.start, *ids.tolist(), markers.end])
        logits = logits[len(source) + 1 : -1].index_fill(1, torch.tensor([markers.mask, pad_id]), -torch.inf)
        best, masked = logits.log_softmax(1).max(1), ids == markers.mask
        ids[masked], scores[masked] = best.indices[masked], best.values[masked]
        ids[scores.argsort(stable=True)[: length * (steps - step) // steps]] = markers.mask
        history.append(ids.tolist())
    return history, scores.mean().item()
