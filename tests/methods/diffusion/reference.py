"""The diffusion objective, written from its formulas on a stock model, one example at a time."""

import json
import math
from pathlib import Path

import torch
import torch.nn.functional as F
import transformers
from torch import nn

from dstrain.runs.base_model import base_files, base_meta_model
from dstrain.storage.tensors import read_whole
from dstrain.training.spec import build_run_spec
from tests.reference import philox, train_plainly

MASKS, FRESH_MASKS, TIME = 0, 1, 2


class PlainDiffusion:
    def __init__(self, config):
        self.config, self.spec = config, build_run_spec(config)
        self.settings = self.spec.method.settings
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(config.model.name)
        self.model = transformers.AutoModelForMaskedLM.from_pretrained(
            config.model.name, attn_implementation="eager"
        )
        self.model.eval()
        lines = Path(config.data.train[0].path).read_text().splitlines()
        self.rows = [json.loads(line) for line in lines]

        # The length head is new, so its starting weights are all that is taken from dstrain.
        start = base_meta_model(config, self.spec.method, base_files(config.model))
        self.parameters = {
            name: self.model.get_parameter(name.removeprefix("model."))
            if name.startswith("model.")
            else nn.Parameter(read_whole(start.weights, name).clone())
            for name, weight in start.network.weights().items()
            if weight.requires_grad
        }

    def trace(self):
        steps, peak = self.config.train.steps, self.config.train.lr
        rates = [peak, *(peak * (steps - done) / (steps - 1) for done in range(1, steps))]  # one warm-up step
        return train_plainly(self.parameters, self.step_loss, rates, self.config.train)

    def step_loss(self, step, rows=None):
        rows = rows or [self.rows[index] for index in self.spec.order.examples(step)]
        denoising = length = maskable = 0
        for slot, row in enumerate(rows):
            prompt = self.tokenizer(row["prompt"]).input_ids
            response = self.tokenizer(row["response"]).input_ids[1:]
            prompt = prompt if self.settings.separator else prompt[:-1]
            maskable += len(response)
            denoising += sum(
                self.view_loss(prompt, response, step, slot, *view) for view in self.views(step, slot)
            )
            if self.settings.length_weight:
                length += F.cross_entropy(self.length_logits(prompt), torch.tensor(len(response) - 2))
        divisor = (maskable if self.settings.weighting == "1/t" else len(rows)) * self.settings.views
        return denoising / divisor + self.settings.length_weight * length / len(rows)

    def uniform(self, *counter):
        return philox(self.config.train.seed, *counter)[0] / 2**32

    def views(self, step, slot):
        """Each view's time, and the stream of its masks."""
        draws = [self.uniform(step, slot, view, TIME) for view in range(self.settings.views)]
        if self.settings.weighting == "1/t":
            times = [0.001 + 0.999 * draw for draw in draws]
        else:
            times = [math.floor(draw * self.settings.timesteps) + 1 for draw in draws]
        first, *others = sorted(times, reverse=True)
        return [(first, MASKS), *((time, FRESH_MASKS if time == first else MASKS) for time in others)]

    def view_loss(self, prompt, response, step, slot, time, stream):
        horizon, n = self.settings.timesteps, len(response)
        rate, weight, uniform_weight = {
            "linear": (time / horizon, (horizon - time + 1) / n, horizon / n),
            "constant": (time / horizon, horizon / n, horizon / n),
            "1/t": (time, 1 / time, 1 / time),
        }[self.settings.weighting]
        ids = torch.tensor(prompt + response)
        masked = [p for p in range(len(prompt), len(ids)) if self.uniform(step, slot, p, stream) < rate]
        noised = ids.clone()
        noised[masked] = self.tokenizer.mask_token_id
        log_p = self.model(noised[None]).logits[0].log_softmax(-1)
        cross_entropy, uniform = -log_p[masked, ids[masked]].sum(), -log_p[masked].mean(-1).sum()
        smoothing = self.settings.label_smoothing
        return (1 - smoothing) * weight * cross_entropy + smoothing * uniform_weight * uniform

    def length_logits(self, prompt):
        def linear(name, states):
            return F.linear(
                states, *(self.parameters[f"heads.length.{name}.{kind}"] for kind in ("weight", "bias"))
            )

        def norm(name, states):
            scale, shift = (self.parameters[f"heads.length.{name}.{kind}"] for kind in ("weight", "bias"))
            return F.layer_norm(states, scale.shape, scale, shift)

        states = self.model.base_model(torch.tensor([prompt])).last_hidden_state[0].detach()
        width, heads = states.shape[1], self.model.config.num_attention_heads
        projected = linear("query_key_value", norm("attention_norm", states))
        query, key, value = (
            part.view(len(prompt), heads, -1).transpose(0, 1) for part in projected.chunk(3, 1)
        )
        attention = (query @ key.mT / math.sqrt(width / heads)).softmax(-1) @ value
        states = states + linear("attention_output", attention.transpose(0, 1).flatten(1))
        states = states + linear(
            "feed_forward.3", F.gelu(linear("feed_forward.1", norm("feed_forward.0", states)))
        )
        angles = math.log(len(prompt)) * torch.linspace(0.1, 8, width // 2)
        summary = norm("final_norm", states).mean(0) + torch.cat([angles.sin(), angles.cos()])
        return linear("classifier.2", linear("classifier.0", summary).tanh())
