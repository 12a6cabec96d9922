"""Synthetic data, tokenizer and weights, which cost a job the same memory and time as its real ones."""

import json
import math
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import tokenizers
import torch
import transformers
from torch import Tensor, nn

from dstrain import recipes
from dstrain.config.data import DataConfig
from dstrain.config.schema import Config, ModelConfig
from dstrain.distributed.console import without_messages
from dstrain.errors import UserError
from dstrain.models.hf.architecture import load_architecture
from dstrain.models.hf.hub import resolve_base_model
from dstrain.models.hf.positions import stretch_config
from dstrain.models.hf.tokenizer_files import AS_SAVED
from dstrain.models.meta_model import MetaModel
from dstrain.runs.base_model import base_meta_model
from dstrain.storage.tensors import Shape
from dstrain.training.spec import RunSpec, build_run_spec

_SPECIAL = {"bos": "<s>", "cls": "<s>", "pad": "<pad>", "eos": "</s>", "sep": "</s>", "unk": "<unk>"}
_OTHER_SPECIAL = ["<mask>", "<|im_start|>", "<|im_end|>"]
_MOST_WORDS = 2000
_TASKS = 4
"""The number of synthetic tasks, for a method that holds tasks out. Each can fill a whole step."""
_NOISE_PERIOD = 1_000_003  # a prime, so that no two rows of a matrix are the same


@dataclass(frozen=True)
class SyntheticLengths:
    """The prompt and response tokens of every synthetic example. By default they fill `data.max_length`."""

    prompt: int | None = None
    response: int | None = None

    def response_within(self, data: DataConfig, max_length: int) -> int:
        """Return the response's tokens: as given, else `max_response_length` or a quarter of `max_length`.

        A default is at most half of `max_length`. A given length that leaves a prompt no room is refused.
        """
        if self.response and self.response > max_length - 8:
            raise UserError(
                f"A response of {self.response} tokens leaves a prompt no room in the {max_length} of "
                "data.max_length. Lower --response-tokens."
            )
        return self.response or min(data.max_response_length or max_length // 4, max_length // 2)


@contextmanager
def synthetic_spec(config: Config, lengths: SyntheticLengths, whole_steps: bool) -> Iterator[RunSpec]:
    """Yield the config's `RunSpec` on a synthetic tokenizer and rows, with the vocabulary untrimmed.

    The spec's files are temporary, and last as long as the block. With `whole_steps` there are enough rows to
    fill real steps; without it there are just a few.
    """
    with tempfile.TemporaryDirectory(prefix="dstrain-") as name:
        folder = Path(name)
        (folder / "config.json").write_text(_model_sizes(config.model), encoding="utf-8")
        architecture = load_architecture(name)
        _ = architecture.family  # refuses what is not a language model
        words = _write_tokenizer(folder, architecture.config.vocab_size)
        try:
            if config.model.max_positions:
                stretch_config(architecture, config.model.max_positions)
            max_length = architecture.checked_max_length(config.max_length)
            response = lengths.response_within(config.data, max_length)
            prompt = min(lengths.prompt or max_length, max_length - response)
            step = config.train.examples_per_step or (config.train.batch_tokens or 0) // (prompt + response)
            _write_rows(folder / "rows.jsonl", words, _TASKS * max(2, step * whole_steps), prompt, response)
            data = {"train": folder / "rows.jsonl", "max_length": max_length, "cache_dir": name, "workers": 1}
            changes = {
                "model": config.model.model_copy(update={"name": name, "trim_vocab": False}),
                "data": DataConfig.parse(data),
                # These may name categories of the real data, and a token of the real tokenizer.
                "method": config.method.parse(config.method.model_dump(exclude={"meta_test", "mask_token"})),
            }
            with without_messages("dstrain.data"):
                spec = build_run_spec(config.model_copy(update=changes))
            yield spec
        except UserError as error:
            raise UserError(str(error).replace(name, config.model.name)) from None


def synthetic_meta_model(spec: RunSpec) -> MetaModel:
    """Build the spec's network on the meta device, with synthetic weights that need no files."""
    config = spec.config
    network = base_meta_model(config, spec.method, files=None).network
    if config.model.init == "pretrained" and network.model_type.stores_untied_head(network.model.config):
        head = network.model.get_output_embeddings()
        head.weight = nn.Parameter(torch.empty_like(head.weight), head.weight.requires_grad)
    shapes = {name: tuple(weight.shape) for name, weight in network.weights().items()}
    return MetaModel(network, SyntheticWeights(shapes))


class SyntheticWeights:
    """A `TensorSource` of ones for norms, zeros for biases, and repeating Gaussian noise for matrices."""

    def __init__(self, shapes: Mapping[str, Shape]) -> None:
        self.shapes = shapes
        self._noise = 0.02 * torch.randn(_NOISE_PERIOD, generator=torch.Generator().manual_seed(0))

    def read(self, name: str, start: int, stop: int) -> Tensor:
        if len(self.shapes[name]) <= 1:
            return torch.full((stop - start,), float(not name.endswith("bias")))
        noise = self._noise.roll(-start).bfloat16()
        return noise.repeat(math.ceil((stop - start) / _NOISE_PERIOD))[: stop - start]


def _model_sizes(model: ModelConfig) -> str:
    """Return the text of the model's config.json. A recipe's model has it bundled, and needs no download."""
    if not Path(model.name).exists() and (shipped := recipes.architecture(model.name)):
        return json.dumps(shipped)
    return load_architecture(*resolve_base_model(model.name, model.revision)).config.to_json_string()


def _write_tokenizer(folder: Path, vocabulary: int) -> list[str]:
    """Write a word-level tokenizer to `folder`, and return its words, each of which is one token."""
    special = [*dict.fromkeys(_SPECIAL.values()), *_OTHER_SPECIAL]
    words = [f"w{number}" for number in range(min(vocabulary - len(special), _MOST_WORDS))]
    ids = {token: number for number, token in enumerate([*special, *words])}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(ids, _SPECIAL["unk"]))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    backend.add_special_tokens(special)
    names = {f"{role}_token": token for role, token in _SPECIAL.items()}
    stock = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, mask_token="<mask>", **names)
    stock.init_kwargs[AS_SAVED] = True
    stock.save_pretrained(folder)
    return words


def _write_rows(path: Path, words: list[str], count: int, prompt: int, response: int) -> None:
    draw = np.random.default_rng(0)
    with path.open("w", encoding="utf-8") as file:
        for number in range(count):
            texts = [" ".join(draw.choice(words, length)) for length in (prompt, response)]
            row = {"prompt": texts[0], "response": texts[1], "task": str(number % _TASKS)}
            print(json.dumps(row), file=file)
