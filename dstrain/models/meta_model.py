"""Build a network on the meta device, together with the source from which its weights will be read."""

import copy
import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from dstrain.config.adapter import AdapterConfig
from dstrain.errors import UserError
from dstrain.models.adapters.bottleneck import Bottlenecks, add_bottlenecks
from dstrain.models.adapters.files import Adapter
from dstrain.models.adapters.lora import FoldedWeights, Lora, add_lora
from dstrain.models.adapters.mask_offset import MASK_OFFSET, MASK_OFFSET_WEIGHT, MaskOffset
from dstrain.models.adapters.tables import adapt_tables
from dstrain.models.causal import CausalNetwork
from dstrain.models.finite import checked_cast
from dstrain.models.hf.architecture import Architecture
from dstrain.models.hf.config_file import with_sub_configs
from dstrain.models.hf.conversion import to_model_layout
from dstrain.models.hf.export_format import HEADS_FILE
from dstrain.models.hf.positions import stretch_model
from dstrain.models.hf.weight_files import WeightFiles
from dstrain.models.hf.weight_names import computed_weights, match_weights
from dstrain.models.initialisation import InitialWeights, reset_parameters
from dstrain.models.masked import MaskedNetwork
from dstrain.models.meta_device import materialise, on_meta_device
from dstrain.models.network import Network
from dstrain.models.seq2seq import Seq2SeqNetwork
from dstrain.models.stored_weights import Additions
from dstrain.models.vocabulary import GrownWeights
from dstrain.storage.tensors import Overlay, Renamed, TensorSource, read_whole

log = logging.getLogger(__name__)

NETWORKS: dict[str, type[Network]] = {
    "masked": MaskedNetwork,
    "causal": CausalNetwork,
    "seq2seq": Seq2SeqNetwork,
}


@dataclass(frozen=True)
class MetaModel:
    """A network whose weights are not loaded yet, and their source. Each rank can read just its shards."""

    network: Network
    """Its parameters are on the meta device."""
    weights: TensorSource
    """Under the names of `network.weights()`, and of any buffers that the model's files hold."""

    def replica(self, device: torch.device, dtype: torch.dtype) -> Network:
        """Load all the weights into `network`, unsharded, and return it frozen and in eval mode.

        A weight that is not finite in `dtype` raises `BrokenModel`.
        """
        model = self.network.architecture.name
        for name, parameter in self.network.weights().items():
            values = read_whole(self.weights, name).to(device, copy=True)
            materialise(parameter, checked_cast(values, dtype, name.removeprefix("model."), model))
        return self.network.to(device).eval().requires_grad_(False)


def build_meta_model(
    architecture: Architecture,
    files: WeightFiles | None,
    make_heads: Callable[[], Mapping[str, nn.Module]],
    *,
    seed: int = 0,
    dropout: float | None = None,
    adapter: AdapterConfig | None = None,
    new_heads: bool = True,
    prepare: Callable[[Network], None] = lambda network: None,
    additions: Additions | None = None,
) -> MetaModel:
    """Build the network on the meta device, and work out where each of its starting weights comes from.

    Args:
        architecture: The model's config and folder.
        files: The pretrained weights, or None for random ones.
        make_heads: Creates the method's own modules, as `Method.heads` does.
        seed: Seeds every weight that is not read from a file.
        dropout: If given, it replaces every dropout rate in the model's config.
        adapter: The adapter to add. If the model's folder is itself an adapter, this continues it. With None,
            a saved LoRA adapter is folded into the weights.
        new_heads: Whether heads that the folder lacks start from random weights. Otherwise that is an error.
        prepare: Changes the network before it has weights, as `Method.prepare_network` does.
        additions: The saved adapter and heads. By default those in the model's folder.
    """
    if additions is None:
        additions = Additions.in_folder(architecture.folder, architecture.name) if files else Additions()
    network_class = NETWORKS[architecture.family]
    network_class.check(architecture)
    text_weights = None
    if files and files.multimodal:
        text_weights, is_tied = files.multimodal.text_weights(files, architecture.name)
        architecture.config.tie_word_embeddings = is_tied
    stored = architecture.stored_sizes if files else {}
    config = _with_dropout(architecture.config, dropout)
    if "max_position_embeddings" in stored:  # they are stretched once they have been matched
        config.max_position_embeddings = stored["max_position_embeddings"]
    with on_meta_device():
        model = network_class.auto_class.from_config(
            config,
            attn_implementation=network_class.attention_for(architecture),
            dtype=torch.float32,
            trust_remote_code=False,
        )
        heads = nn.ModuleDict({**make_heads(), **_mask_offset(architecture, model, adapter, additions.heads)})
    model.tie_weights()

    model_weights: TensorSource
    if files is None:
        model_weights = InitialWeights(model, model._init_weights, seed, "model.")
    elif text_weights:
        model_weights = _matched(model, text_weights, architecture)
    else:
        converted, architecture.layout.conversions = to_model_layout(model, files, architecture.name)
        model_weights = _matched(model, converted, architecture)
    if "max_position_embeddings" in stored:
        model_weights = stretch_model(model, model_weights, architecture)
    if saved := additions.adapter:
        saved.check_fit(model, architecture.name)
    model_weights = _adapted(model, model_weights, adapter, saved, seed)
    network = network_class(architecture, model, dict(heads.items()))

    head_weights = _head_weights(heads, architecture, additions.heads, seed, new_heads)
    weights: TensorSource = Overlay(model_weights, head_weights)
    rows = model.config.vocab_size
    prepare(network)
    if model.config.vocab_size > rows:
        weights = GrownWeights(weights, network.vocabulary_weights(), model.config.vocab_size)
    weights = adapt_tables(model, architecture, weights, adapter, saved if isinstance(saved, Lora) else None)
    buffers = {name: buffer for name, buffer in network.named_buffers() if name in weights.shapes}
    for name, buffer in buffers.items():
        buffer.copy_(read_whole(weights, name))
    return MetaModel(network, Renamed(weights, {name: name for name in [*network.weights(), *buffers]}))


def _matched(model: Any, converted: TensorSource, architecture: Architecture) -> TensorSource:
    """Return the model's weights under a network's names, with rows for the tokens that were added."""
    rows = architecture.config.vocab_size
    keys = match_weights(
        model, converted, architecture.name, architecture.stored_sizes.get("vocab_size", rows)
    )
    weights = Renamed(converted, {f"model.{name}": key for name, key in keys.items()})
    if computed := {f"model.{name}" for name in computed_weights(model)} - weights.shapes.keys():
        fresh = InitialWeights(model, model._init_weights, 0, "model.")
        weights = Renamed(
            Overlay(weights, fresh), {name: name for name in [*weights.shapes, *sorted(computed)]}
        )
    wanted = {f"model.{name}": tensor.shape for name, tensor in model.state_dict().items()}
    tables = [name for name, shape in weights.shapes.items() if shape != wanted[name]]
    return GrownWeights(weights, tables, rows) if tables else weights


def _adapted(
    model: Any, weights: TensorSource, adapter: AdapterConfig | None, saved: Adapter | None, seed: int
) -> TensorSource:
    """Add, continue or fold in an adapter, and return the source of the model's weights after that."""
    if isinstance(saved, Bottlenecks):
        return add_bottlenecks(model, weights, adapter or AdapterConfig(), seed, start=saved)
    if adapter is None:
        return FoldedWeights(weights, replace(saved, rows={}), model) if saved else weights
    if adapter.kind == "lora":
        return add_lora(model, weights, adapter, seed, start=saved)
    if isinstance(saved, Lora):
        raise UserError(
            "model.name is a LoRA adapter. For bottlenecks on it, start from an export made with --merge."
        )
    return add_bottlenecks(model, weights, adapter, seed, start=None)


def _mask_offset(
    architecture: Architecture, model: Any, adapter: AdapterConfig | None, saved: TensorSource | None
) -> dict[str, nn.Module]:
    """Return the head that trains a causal diffusion model's mask token beside a new or a saved adapter."""
    if architecture.family != "causal" or not (diffusion := architecture.diffusion):
        return {}
    if not (adapter or (saved and MASK_OFFSET_WEIGHT in saved.shapes)):
        return {}
    return {MASK_OFFSET: MaskOffset(diffusion.mask_token_id, model.get_input_embeddings().embedding_dim)}


def _with_dropout(config: Any, dropout: float | None) -> Any:
    config = copy.deepcopy(config)
    for part in with_sub_configs(config) if dropout is not None else ():
        for key, value in list(vars(part).items()):
            if ("dropout" in key or key.endswith("pdrop")) and type(value) in (int, float):  # not a flag
                vars(part)[key] = dropout  # past the validation, since MPT declares its rate an int
    return config


def _head_weights(
    heads: nn.Module, architecture: Architecture, saved: TensorSource | None, seed: int, new: bool
) -> TensorSource:
    """Return the heads' weights: those of an earlier export if they fit, or else random ones if `new`."""
    fresh = InitialWeights(heads, reset_parameters, seed, "heads.")
    if not fresh.shapes:
        return fresh
    if saved and saved.shapes == fresh.shapes:
        return saved
    if not new:
        raise UserError(
            f"{architecture.name} lacks the {HEADS_FILE} that it was exported with. Export it again."
        )
    if saved:
        log.warning("The saved heads do not fit this method and data.max_length, so they start afresh.")
    return fresh
