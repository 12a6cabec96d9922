"""Merge experts of one kind and one base into a model or an adapter."""

import logging
import math
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import cast

import torch
import xxhash

from dstrain.config.adapter import AdapterConfig
from dstrain.config.experts import DENSITIES
from dstrain.errors import UserError, did_you_mean
from dstrain.experts.sparse_merges import Dare, SparseMerge, Ties
from dstrain.experts.stored_model import PretrainedBase, StoredModel, check_alike
from dstrain.experts.sums import WeightedSum, base_share, mean
from dstrain.methods.registry import BUILT_IN, create_method, recorded_method, untuned_method
from dstrain.models.adapters.bottleneck import Bottlenecks
from dstrain.models.adapters.files import Adapter, write_adapter
from dstrain.models.adapters.lora import Lora
from dstrain.models.adapters.lora_sum import lora_sum
from dstrain.models.adapters.mask_offset import MASK_OFFSET_WEIGHT, FoldedMaskOffset
from dstrain.models.hf.architecture import Architecture, load_architecture
from dstrain.models.hf.export_format import saved_heads, write_export
from dstrain.models.hf.export_info import ExportInfo, MergeInfo
from dstrain.models.hf.generation import add_stops, listed_ids
from dstrain.models.hf.hub import GENERATION_FILE, ModelName, fetch_metadata
from dstrain.storage.tensors import DTYPES, Overlay, Renamed, TensorSource

log = logging.getLogger(__name__)


def merge_settings(algorithm: str, density: float | None, seed: int) -> MergeInfo:
    """Check a merge's algorithm and density, and return those settings that apply to it."""
    if algorithm not in DENSITIES:
        raise UserError(f"There is no merge algorithm '{algorithm}'. {did_you_mean(algorithm, DENSITIES)}")
    if density is not None and algorithm == "linear":
        raise UserError("A linear merge keeps every entry. With --density, give --algorithm ties or dare.")
    if density is not None and not 0 < density <= 1:
        raise UserError(f"--density is {density}, but it is the share that is kept: above 0, and at most 1.")
    return MergeInfo(
        algorithm=algorithm,
        density=density or DENSITIES[algorithm],
        seed=seed if algorithm == "dare" else None,
    )


def default_weights(settings: MergeInfo, count: int) -> list[float]:
    """Return equal weights that make the merge a mean. TIES takes a mean itself, so its weights are 1."""
    return [1.0 if settings.algorithm == "ties" else 1 / count] * count


class Merger:
    """Merges experts of one kind and one base model, with any weights, without loading a whole model.

    In a linear merge, full models give the base plus the weighted sum of their task vectors, LoRA adapters
    the weighted sum of their updates, and bottleneck adapters their weighted mean. TIES and DARE always give
    a full model. The constructor refuses every mismatch among the experts, and reads no tensor whole.
    """

    def __init__(self, names: Sequence[str], base: str | None, settings: MergeInfo, needs_base: bool) -> None:
        """Open the experts and check that they can be merged.

        Args:
            names: The experts' folders or Hub names.
            base: The model that they were tuned from, or None for the one that they name.
            settings: The algorithm.
            needs_base: Whether the weights may not add up to 1. If they do, a linear merge of full models
                needs no base.
        """
        self.experts = list(map(StoredModel.named, names))
        first = self.experts[0]
        self.kind, self.architecture = first.kind, load_architecture(first.name)
        _check_compatible(self.experts, self.architecture)
        self.settings, is_sparse = settings, settings.algorithm != "linear"
        self.is_whole = is_sparse or self.kind == "full"
        """Whether the merge is a full model, and not an adapter."""
        if is_sparse and self.kind == "bottleneck":
            raise UserError(
                f"{settings.algorithm.upper()} merges changes to the base model's weights, and bottleneck "
                "adapters are new layers. Merge them with --algorithm linear."
            )
        self.pretrained = PretrainedBase.named(base) if base else None
        if not base and (needs_base or is_sparse or first.adapter):
            self.pretrained = next(filter(None, map(StoredModel.own_base, self.experts)), None)
            if self.pretrained is None:
                raise UserError(
                    f"{first.name} does not say which model it was tuned from. Give that with --base"
                    + ("." if is_sparse else ", or use weights that add up to 1.")
                )
        self.pretrained = self.pretrained and self.pretrained.as_started_from(first)
        for expert in self.experts if self.pretrained else ():
            expert.check_base(cast(PretrainedBase, self.pretrained))
        wholes = [expert.whole_model() for expert in self.experts] if self.is_whole else []
        self._wholes = [_without_heads(whole.weights) for whole in wholes]
        if wholes:  # this one knows the layout of its files
            self.architecture = wholes[0].network.architecture
        self._heads = _heads(self.experts)
        for expert, weights in zip(self.experts, self._wholes, strict=False):
            check_alike(expert.name, weights, first.name, self._wholes[0])
        self._sparse = self._sparse_merge() if is_sparse else None

    def _sparse_merge(self) -> SparseMerge:
        assert self.pretrained and self.settings.density
        base, density, seed = self.pretrained.meta_model.weights, self.settings.density, self.settings.seed
        check_alike(self.experts[0].name, self._wholes[0], self.pretrained.base.name, base)
        if self.settings.algorithm == "ties":
            return Ties(base, self._wholes, density)
        return Dare(base, self._wholes, density, seed or 0)

    @property
    def kept_ids(self) -> list[int] | None:
        """The tokens that any expert trained, if all have a trimmed vocabulary."""
        trimmed = [expert.info and expert.info.kept_ids for expert in self.experts]
        return sorted({token for ids in trimmed for token in ids or ()}) if all(trimmed) else None

    def effective(self, weights: Sequence[float]) -> list[float]:
        """Validate the weights and return them as they apply: for bottlenecks, scaled to add up to 1.

        Bottlenecks have no task vector, so their weights are the shares of a mean.
        """
        total = math.fsum(weights)
        if (self.kind == "bottleneck" or self._heads) and (min(weights) < 0 or not total):
            what = "Bottleneck adapters" if self.kind == "bottleneck" else "These models' heads"
            raise UserError(f"{what} merge by their mean, so no weight can be negative, nor all be 0.")
        return [weight / total for weight in weights] if self.kind == "bottleneck" else list(weights)

    def adapter(self, weights: Sequence[float]) -> Adapter:
        """Return the merged adapter, for a merge that is not a full model."""
        if self.kind == "lora":
            assert self.pretrained
            loras = [cast(Lora, expert.adapter) for expert in self.experts]
            return lora_sum(loras, weights, self.pretrained.meta_model.weights)
        adapters = [cast(Bottlenecks, expert.adapter) for expert in self.experts]
        return Bottlenecks(mean([adapter.tensors for adapter in adapters], weights), adapters[0].config)

    def outside_adapter(self, weights: Sequence[float]) -> TensorSource:
        """Return the merged tensors that are in no adapter: a full model's weights, and a method's heads.

        They are named as in a `Network`, and computed only when they are read.
        """
        heads = [mean(self._heads, weights)] if self._heads else []
        if not self._wholes:
            return Overlay(*heads)
        if self._sparse:
            return Overlay(self._sparse.merged(weights), *heads)
        if share := base_share(weights):
            assert self.pretrained
            sources = [*self._wholes, self.pretrained.meta_model.weights]
            return Overlay(WeightedSum(sources, [*weights, share]), *heads)
        return Overlay(WeightedSum(self._wholes, weights), *heads)

    def write(self, folder: Path, weights: Sequence[float], dtype: str | None) -> None:
        """Write the merged model or adapter to `folder`.

        `dtype` is "fp32", "bf16" or "fp16". None means the first expert's for full models, and fp32 for
        adapters, even where they give a full model: their updates may be too small for the base's dtype.
        """
        info, others = self._export_info(weights), self.outside_adapter(weights)
        for expert in self.experts:
            add_stops(self.architecture.generation, _stop_ids(expert))
        if self.is_whole:
            config = self.architecture.config
            stored = config.dtype if self.kind == "full" and config.dtype else torch.float32
            if info.diffusion and MASK_OFFSET_WEIGHT in others.shapes:
                assert self.pretrained
                others = FoldedMaskOffset(others, self.pretrained.model, info.diffusion.mask_token_id)
                config.tie_word_embeddings = False
            write_export(folder, self.architecture, others, info, DTYPES[dtype] if dtype else stored)
            return
        assert self.pretrained
        adapter, base = self.adapter(weights), self.pretrained.base
        write_adapter(
            folder,
            self.architecture,
            self.pretrained.model,
            Overlay(adapter.in_network(), others),
            AdapterConfig(rank=adapter.rank) if isinstance(adapter, Lora) else adapter.config,
            ModelName(base.name, base.revision),
            info,
            DTYPES[dtype or "fp32"],
        )
        self.architecture.save_generation(folder)

    def _export_info(self, weights: Sequence[float]) -> ExportInfo:
        """Return the merge's export metadata, with the first expert's method and decoding settings."""
        first, base = self.experts[0], self.pretrained.base if self.pretrained else None
        values = {
            "method": untuned_method(self.architecture),
            "diffusion": self.architecture.diffusion,
            "max_length": self.architecture.checked_max_length(None),
            "base_model": first.name,
            **(first.info.model_dump() if first.info else {}),
            **({"base_model": base.name, "base_fingerprint": base.fingerprint} if base else {}),
            **({"resized": {}} if self.is_whole else {}),
        }
        parts = [(expert.name, weight) for expert, weight in zip(self.experts, weights, strict=True)]
        values |= {"step": 0, "checkpoint": None, "training": None, "kept_ids": self.kept_ids}
        return ExportInfo.model_validate(values | {"merged_from": parts, "merge": self.settings})


def _check_compatible(experts: list[StoredModel], architecture: Architecture) -> None:
    first, vocabulary = experts[0], _vocabulary(architecture)
    for other in experts[1:]:
        pair = f"{first.name} and {other.name}"
        if other.kind != first.kind:
            raise UserError(
                f"{pair} are of different kinds, {first.kind} and {other.kind}. Merge experts of one kind; "
                "`dstrain export --merge` makes a full model of a LoRA run."
            )
        if (
            isinstance(first.adapter, Bottlenecks)
            and first.adapter.config != cast(Bottlenecks, other.adapter).config
        ):
            raise UserError(f"{pair} differ in reduction or train_norms, so they have no mean.")
        own = load_architecture(other.name)
        if _denoising(own) != _denoising(architecture):
            raise UserError(f"{pair} differ in their attention, shift or mask token, so they have no mean.")
        if _vocabulary(own) != vocabulary:
            raise UserError(f"{pair} have different tokenizers, so they are not experts of one base model.")
    _check_same("base models", {expert.name: expert.base_fingerprint() for expert in experts})
    methods = {expert.name: expert.info.method for expert in experts if expert.info}
    _check_same("methods", {name: method["name"] for name, method in methods.items()})
    if len({method.get("chat_template") for method in methods.values()}) > 1:
        log.warning(f"The experts learnt different chat templates. The merge takes that of {first.name}.")


def _check_same(what: str, values: dict[str, str | None]) -> None:
    owners = {value: name for name, value in reversed(values.items()) if value is not None}
    if len(owners) > 1:
        one, other, *_ = sorted(owners.values())
        raise UserError(f"{one} and {other} come from different {what}, so they cannot be merged.")


def _stop_ids(expert: StoredModel) -> list[int]:
    """Return the tokens at which an expert stops. An adapter of version 0.1 has them only by its template."""
    architecture, info = load_architecture(expert.name), expert.info
    ids = listed_ids(architecture.generation.get("eos_token_id"))
    is_recorded = not expert.adapter or (architecture.folder / GENERATION_FILE).is_file()
    if info and not is_recorded and info.method["name"] in BUILT_IN:
        with suppress(UserError):
            ids += create_method(recorded_method(info.method), architecture, info.max_length).stop_ids
    return ids


def _denoising(architecture: Architecture) -> object:
    """Return what a causal diffusion model's weights depend on, or None for any other model."""
    info = architecture.diffusion if architecture.family == "causal" else None
    return info and (info.shift, info.block_size, info.mask_token_id)


def _vocabulary(architecture: Architecture) -> str:
    """Return a digest of the vocabulary, so that only one tokenizer at a time is in memory."""
    return xxhash.xxh3_128_hexdigest(ascii(sorted(architecture.tokenizer.stock.get_vocab().items())).encode())


def _without_heads(weights: TensorSource) -> TensorSource:
    return Renamed(weights, {name: name for name in weights.shapes if not name.startswith("heads.")})


def _heads(experts: list[StoredModel]) -> list[TensorSource]:
    """Return each expert's method heads, or []. The base lacks them, so they have no task vector."""
    heads = [saved_heads(fetch_metadata(expert.name)) or Overlay() for expert in experts]
    for expert, own in zip(experts, heads, strict=True):
        check_alike(expert.name, own, experts[0].name, heads[0])
    return heads if heads[0].shapes else []
