"""Train chosen tokens' rows of the embedding and the head beside LoRA, which freezes those tables.

The rows replace the table's own. Each run of consecutive ids is a weight, `<table>.token_rows.<first id>`, so
the names in a checkpoint say which tokens it trained.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn

from dstrain.errors import UserError, did_you_mean
from dstrain.models.adapters.substitution import substitute
from dstrain.models.hf.architecture import Architecture
from dstrain.storage.tensors import Overlay, Shape, TensorSource, read_by_rows, read_whole

RUN_OF_ROWS = re.compile(r"(.+)\.token_rows\.(\d+)")

Rows = Mapping[str, Mapping[int, Tensor]]
"""By the name of a table's module and then by token id: a row."""


class TokenRows(nn.Module):
    """The trained rows of one table."""

    ids: Tensor

    def __init__(self, ids: Sequence[int], width: int) -> None:
        super().__init__()
        self.register_buffer("ids", torch.tensor(ids), persistent=False)
        for run in _runs(ids):
            self.register_parameter(str(run[0]), nn.Parameter(torch.empty(len(run), width, device="meta")))

    def forward(self) -> tuple[Tensor, Tensor]:
        return self.ids, torch.cat([getattr(self, name) for name in self._parameters])


class StoredRows:
    """A `TensorSource` of `rows`, with a tensor for each run of consecutive ids."""

    def __init__(self, rows: Rows) -> None:
        self._runs = {
            f"{table}.token_rows.{run[0]}": torch.stack([own[token] for token in run])
            for table, own in rows.items()
            for run in _runs(own)
        }
        self.shapes: dict[str, Shape] = {name: tuple(run.shape) for name, run in self._runs.items()}

    def read(self, name: str, start: int, stop: int) -> Tensor:
        return self._runs[name].view(-1)[start:stop]


class FoldedRows:
    """A `TensorSource` of a network's `weights`, with `rows` in place of their tables' own."""

    def __init__(self, weights: TensorSource, rows: Rows, model: Any) -> None:
        self._weights, self.shapes = weights, weights.shapes
        self._rows = {
            f"model.{name}": own
            for table, own in rows.items()
            for name, weight in model.named_parameters(remove_duplicate=False)
            if weight is model.get_submodule(table).weight
        }

    def read(self, name: str, start: int, stop: int) -> Tensor:
        if name not in self._rows:
            return self._weights.read(name, start, stop)
        return read_by_rows(self.shapes[name], start, stop, partial(self._replaced, name))

    def _replaced(self, name: str, first: int, end: int) -> Tensor:
        width = self.shapes[name][1]
        table = (
            self._weights.read(name, first * width, end * width).to(torch.float32, copy=True).view(-1, width)
        )
        for token, row in self._rows[name].items():
            if first <= token < end:
                table[token - first] = row
        return table


def read_rows(source: TensorSource) -> Rows:
    """Read every run of rows in `source`, in fp32 and in the order of the ids."""
    rows: dict[str, dict[int, Tensor]] = defaultdict(dict)
    for match in filter(None, map(RUN_OF_ROWS.fullmatch, source.shapes)):
        rows[match[1]].update(enumerate(read_whole(source, match[0]).float(), int(match[2])))
    return {table: dict(sorted(own.items())) for table, own in rows.items()}


def read_row(weights: TensorSource, table: str, token: int) -> Tensor:
    """Read one token's row of the module `table`, in fp32, from a network's `weights`."""
    width = weights.shapes[name := f"model.{table}.weight"][1]
    return weights.read(name, token * width, (token + 1) * width).float()


def token_ids(tokens: Iterable[str | int], architecture: Architecture) -> list[int]:
    """Return the sorted ids of `model.adapter.tokens`, each of which is a token's text or its id."""
    vocabulary, size, ids = architecture.tokenizer.stock.get_vocab(), architecture.config.vocab_size, set()
    for token in tokens:
        if isinstance(token, str) and token not in vocabulary:
            hint = did_you_mean(token, architecture.tokenizer.stock.get_added_vocab())
            raise UserError(
                f"model.adapter.tokens: {token!r} is not one token of {architecture.name}. "
                f"To make it one, list it in model.add_tokens. {hint}"
            )
        ids.add(number := vocabulary[token] if isinstance(token, str) else token)
        if number >= size:
            raise UserError(
                f"model.adapter.tokens: {architecture.name} has {size:,} rows, and none for {token!r}."
            )
    return sorted(ids)


def token_tables(model: Any) -> dict[str, list[nn.Module]]:
    """Map the embedding's name, and an untied head's, to all the modules that share that table."""
    names = {module: name for name, module in model.named_modules()}
    tables: dict[str, list[nn.Module]] = {}
    for table in (model.get_input_embeddings(), model.get_output_embeddings()):
        if not any(table in sharers for sharers in tables.values()):
            tables[names[table]] = [
                other for other in names if other._parameters.get("weight") is table.weight
            ]
    return tables


def add_token_rows(model: Any, weights: TensorSource, ids: Sequence[int]) -> TensorSource:
    """Train the rows `ids` of a network's model on the meta device, and return the source of all its weights.

    The rows start as they are in `weights`, unless that holds an adapter's rows to go on from.
    """
    start = {}
    for name, sharers in token_tables(model).items():
        table = model.get_submodule(name)
        table.token_rows = TokenRows(ids, table.weight.shape[1])
        for module in sharers:
            substitute(module, {"weight": (with_rows, table.token_rows)})
        start[f"model.{name}"] = {token: read_row(weights, name, token) for token in ids}
    for name, saved in read_rows(weights).items():
        start[name] |= saved
    return Overlay(StoredRows(start), weights)


def with_rows(table: Tensor, ids: Tensor, rows: Tensor) -> Tensor:
    """Return a copy of `table` that has `rows` at `ids`."""
    return table.index_copy(0, ids, rows)


def _runs(ids: Iterable[int]) -> list[list[int]]:
    """Split ids into runs of consecutive ones.

    Example:
        >>> _runs([7, 2, 3])
        [[2, 3], [7]]
    """
    groups = groupby(enumerate(sorted(ids)), key=lambda pair: pair[1] - pair[0])
    return [[token for _, token in group] for _, group in groups]
