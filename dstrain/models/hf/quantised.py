"""Dequantise FP8 and MXFP4 weights as they are read, and refuse other quantisations."""

import math
import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from dstrain.errors import UserError
from dstrain.storage.tensors import Shape, TensorSource, read_by_rows

_METHODS = ("fp8", "mxfp8", "fbgemm_fp8", "mxfp4")
_FP8 = (torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz)
_ACTIVATION_SCALES = re.compile(r"[._](activation_scale|input_scale|input_scale_ub|qscale_act)$")
_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
"""The magnitudes of a 4-bit float. Its highest bit is the sign."""

_WAY_ON = (
    "dstrain dequantises only FP8 and MXFP4. Use the model that it was made from, which its model card "
    "names as base_model, or dequantise it with the library that quantised it and save that."
)


def quantisation_of(config: Mapping[str, Any], model_name: str) -> dict[str, Any]:
    """Return the `quantization_config` in a config.json, or {}. Refuse one that cannot be dequantised."""
    settings = config.get("quantization_config") or (config.get("text_config") or {}).get(
        "quantization_config"
    )
    if not settings:
        return {}
    settings = settings if isinstance(settings, dict) else {}
    method = settings.get("quant_method")
    if method in _METHODS or (method == "modelopt" and settings.get("quant_algo") == "FP8"):
        return settings
    if method == "compressed-tensors" and _is_plain_fp8(settings):
        return settings
    kind = " ".join(
        str(settings[key]) for key in ("quant_method", "quant_algo", "format") if settings.get(key)
    )
    raise UserError(f"{model_name} is quantised with {kind or 'an unnamed method'}. {_WAY_ON}")


def _is_plain_fp8(settings: Mapping[str, Any]) -> bool:
    """Whether compressed-tensors has done nothing to the weights but scale them to FP8."""
    is_sparse = (settings.get("sparsity_config") or {}).get("format", "dense") != "dense"
    return not (is_sparse or settings.get("transform_config")) and all(
        (scheme.get("type"), scheme.get("num_bits"), scheme.get("symmetric", True)) == ("float", 8, True)
        for scheme in _weight_schemes(settings)
    )


def _weight_schemes(settings: Mapping[str, Any]) -> list[dict[str, Any]]:
    groups = (settings.get("config_groups") or {}).values()
    return [group["weights"] for group in groups if isinstance(group, dict) and group.get("weights")]


class Dequantised:
    """A `TensorSource` of `files` in which each quantised weight is in fp32, and its scales are gone.

    The tensors themselves show which weights are quantised. `settings`, from `quantisation_of`, gives the
    size of their blocks.
    """

    def __init__(self, files: TensorSource, settings: Mapping[str, Any], model_name: str) -> None:
        self._files, self._settings, self._model_name = files, settings, model_name
        self._weights: dict[str, _Scaled | _Mxfp4Experts] = {}
        for name in files.shapes:
            stem = name.removesuffix("_blocks")
            if stem != name and f"{stem}_scales" in files.shapes:
                self._weights[stem] = self._mxfp4(name, f"{stem}_scales")
            elif weight := self._scaled(name):
                self._weights[name] = weight
        parts = {part for weight in self._weights.values() for part in (weight.values, weight.scales)}
        self.shapes = {
            name: shape
            for name, shape in files.shapes.items()
            if name not in parts and not (parts and _ACTIVATION_SCALES.search(name))
        } | {name: weight.shape for name, weight in self._weights.items()}
        for name in self.shapes.keys() - self._weights.keys() if settings else ():
            if self._dtype(name) in _FP8:
                raise self._damaged(f"{name} is in FP8, but has no scales")

    def read(self, name: str, start: int, stop: int) -> Tensor:
        if name not in self._weights:
            values = self._files.read(name, start, stop)
            return values.float() if values.dtype in _FP8 else values
        if start >= stop:
            return torch.empty(0)
        return read_by_rows(self.shapes[name], start, stop, self._weights[name].rows)

    def _mxfp4(self, values: str, scales: str) -> "_Mxfp4Experts":
        shape = self._files.shapes[values]
        if len(shape) != 4 or shape[:3] != self._files.shapes[scales]:
            raise self._damaged(f"{scales} does not have a scale for each block of {values}")
        return _Mxfp4Experts(self._files, values, scales)

    def _scaled(self, name: str) -> "_Scaled | None":
        owner = name.removesuffix("weight")
        names = (f"{name}_scale_inv", f"{name}_scale", f"{owner}scale", f"{owner}qscale_weight")
        scales = next((key for key in names if key in self._files.shapes), None)
        if scales is None or not (shape := self._files.shapes[name]):
            return None
        if (dtype := self._dtype(name)) not in _FP8:
            if dtype.is_floating_point:
                return None
            if self._settings.get("quant_method") != "fp8":
                raise UserError(f"{self._model_name} is quantised to integers, in {name}. {_WAY_ON}")
            shape = (*shape[:-1], 2 * shape[-1])  # two 4-bit floats a byte, as in DeepSeek-V4's experts
        grid = self._files.shapes[scales]
        grid = (1,) * len(shape) if math.prod(grid) == 1 else grid + (1,) * (len(shape) - len(grid))
        if not (block := self._block(shape, grid)):
            raise self._damaged(f"the scales {scales}, {list(grid)}, do not fit {name}, {list(shape)}")
        return _Scaled(self._files, name, scales, shape, grid, block)

    def _block(self, shape: Shape, grid: Shape) -> Shape | None:
        """Return the shape that one scale covers. Only the config can tell it if the last block is short."""
        if len(shape) != len(grid) or 0 in grid:
            return None
        stated = [scheme.get("block_structure") for scheme in _weight_schemes(self._settings)]
        blocks = [
            (*[1] * (len(shape) - 2), *block)
            for block in (self._settings.get("weight_block_size", (128, 128)), *stated)
            if isinstance(block, list | tuple) and len(block) == 2 <= len(shape)
        ]
        for block in blocks:
            if grid == tuple(-(-size // step) for size, step in zip(shape, block, strict=True)):
                return block
        steps, rests = zip(*map(divmod, shape, grid), strict=True)
        return None if any(rests) else steps

    def _dtype(self, name: str) -> torch.dtype:
        return self._files.read(name, 0, 0).dtype

    def _damaged(self, detail: str) -> UserError:
        return UserError(f"Cannot dequantise {self._model_name}: {detail}. Download or copy it again.")


class _Scaled:
    """A weight of `shape` with a `grid` of scales, one for each `block`: of a tensor, a channel or a tile."""

    def __init__(
        self, files: TensorSource, values: str, scales: str, shape: Shape, grid: Shape, block: Shape
    ) -> None:
        self._files, self.values, self.scales = files, values, scales
        self.shape, self._grid, self._block = shape, grid, block

    def rows(self, first: int, end: int) -> Tensor:
        values = _rows(self._files, self.values, self._files.shapes[self.values], first, end)
        low, high = first // self._block[0], (end - 1) // self._block[0] + 1
        scales = _factors(_rows(self._files, self.scales, self._grid, low, high))
        scales = scales[torch.arange(first, end) // self._block[0] - low]
        for dimension in range(1, len(self.shape)):
            if self._grid[dimension] > 1:
                places = torch.arange(self.shape[dimension]) // self._block[dimension]
                scales = scales.index_select(dimension, places)
        return (values.float() if values.is_floating_point() else _unpacked(values)).mul_(scales)


class _Mxfp4Experts:
    """A layer's experts as gpt-oss stores them, [experts, outputs, blocks, bytes]. They come transposed."""

    def __init__(self, files: TensorSource, values: str, scales: str) -> None:
        self._files, self.values, self.scales = files, values, scales
        experts, outputs, blocks, size = files.shapes[values]
        self.shape = (experts, blocks * size * 2, outputs)

    def rows(self, first: int, end: int) -> Tensor:
        experts = torch.empty(end - first, *self.shape[1:])
        for index, expert in enumerate(experts, first):
            values, scales = (
                _rows(self._files, name, self._files.shapes[name], index, index + 1)[0]
                for name in (self.values, self.scales)
            )
            expert.copy_(_unpacked(values).mul_(_factors(scales)[..., None]).flatten(1).T)
        return experts


def _rows(files: TensorSource, name: str, shape: Shape, first: int, end: int) -> Tensor:
    width = math.prod(shape[1:])
    return files.read(name, first * width, end * width).view(end - first, *shape[1:])


def _factors(scales: Tensor) -> Tensor:
    """Scales that are stored as bytes are exponents of two."""
    return (scales.float() - 127).exp2() if scales.dtype == torch.uint8 else scales.float()


def _unpacked(packed: Tensor) -> Tensor:
    """Decode two 4-bit floats from each byte, the lower half first."""
    codes = packed.view(torch.uint8)
    table = torch.tensor([*_E2M1, *(-value for value in _E2M1)])
    return table[torch.stack([codes & 15, codes >> 4], dim=-1).flatten(-2).int()]
