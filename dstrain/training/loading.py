"""Load a run's weights and optimiser state into the ZeRO-3 engine, from the base model or a checkpoint."""

import torch

from dstrain.checkpoint.shards import Checkpoint
from dstrain.config.schema import TrainConfig
from dstrain.distributed.ranks import Ranks
from dstrain.engine.ds_config import DeepSpeedConfig
from dstrain.engine.hvp import ShardedHvp
from dstrain.engine.internals import whole_shape
from dstrain.engine.zero import start_engine
from dstrain.errors import UserError
from dstrain.methods.base import MethodContext
from dstrain.models.autoregressive import add_reference
from dstrain.models.compiling import compile_layers
from dstrain.models.dropout import replace_dropout
from dstrain.models.meta_model import MetaModel
from dstrain.models.network import Network
from dstrain.models.randomness import LayerDrop, remove_randomness
from dstrain.models.vocabulary import TrimmedWeights
from dstrain.runs.record import KEPT_IDS, method_state
from dstrain.storage.tensors import Overlay
from dstrain.training.spec import RunSpec
from dstrain.training.train_module import TrainModule


def check_options(train: TrainConfig, network: Network, precision: str) -> None:
    """Refuse the settings in `train` that this model cannot follow."""
    name = network.architecture.name
    if precision != "fp32" and network.model_type.needs_fp32:
        raise UserError(f"{name} has weights that must stay in fp32. Set train.precision=fp32.")
    if train.gradient_checkpointing and not network.model.supports_gradient_checkpointing:
        raise UserError(
            f"{name} is a {network.architecture.config.model_type} model, whose layers transformers cannot "
            "recompute. Set train.gradient_checkpointing=false."
        )
    if train.router_loss_weight and not network.routing.has_loss:
        raise UserError(
            f"train.router_loss_weight is set, but {name} has no load-balancing loss: it is no mixture of "
            "experts, or its routers are balanced by a bias. Remove the setting."
        )


def load_train_module(
    spec: RunSpec,
    meta_model: MetaModel,
    ds_config: DeepSpeedConfig,
    checkpoint: Checkpoint | None,
    ranks: Ranks,
) -> TrainModule:
    """Shard the network over the ranks, load its weights, and return it ready to train. Call on every rank.

    This also applies the options that change the network: vocabulary trimming, activation checkpointing, a
    frozen reference model and compilation.

    Args:
        meta_model: The network on the meta device, and its starting weights. The network is sharded in place.
        ds_config: The completed DeepSpeed config, from `RunSpec.ds_config`.
        checkpoint: Supplies the trained weights, Adam's moments and the method's state. None for a new run.
    """
    config, network, weights = spec.config, meta_model.network, meta_model.weights
    check_options(config.train, network, "bf16" if ds_config["bf16"]["enabled"] else "fp32")  # for `bench`
    extras = checkpoint.extras() if checkpoint else {}
    if config.model.trim_vocab:
        saved = extras.get(KEPT_IDS, torch.empty(0))
        kept = saved.numpy() if len(saved) else spec.used_ids()
        weights = TrimmedWeights(weights, network.vocabulary_weights(), kept)
        network.trim_vocabulary(kept)
    starting_weights = weights
    if checkpoint:
        _check_fit(network, checkpoint)
        weights = Overlay(checkpoint.source(), weights)
    dtype = torch.bfloat16 if ds_config["bf16"]["enabled"] else torch.float32
    hvp = ShardedHvp(network, network.weightless_copy(), ranks, dtype) if spec.method.needs_twin else None
    if config.model.dropout == 0:
        remove_randomness(network)
    if config.train.gradient_checkpointing:
        # Checking each recomputed tensor against the original would take a tenth of the host's time.
        network.model.activation_checkpointing_enable({"use_reentrant": False, "determinism_check": "none"})
    if ranks.device.type == "cpu":
        network.use_sparse_embedding_gradient()
        replace_dropout(network)

    parameters = network.weights()
    if spec.method.needs_reference:
        frozen, frozen_weights = add_reference(network, starting_weights)
        parameters, weights = parameters | frozen, Overlay(weights, frozen_weights)

    if config.train.compile:
        compile_layers(network, ranks.device)
    engine = start_engine(network, parameters, weights, ds_config, config.train, ranks)
    train_module = TrainModule(spec.method, network.train(), engine, config.train, ranks, LayerDrop(network))
    if hvp:
        spec.method.start(MethodContext(hvp, ranks, config.train.seed, train_module.micro_batches))
    if checkpoint:
        engine.load_moments(checkpoint)
        spec.method.load_state(method_state(extras))
    return train_module


def reload_train_module(
    train_module: TrainModule, meta_model: MetaModel, checkpoint: Checkpoint | None
) -> None:
    """Reuse a loaded `TrainModule` for another run of the same `MetaModel`, such as the next expert.

    The trained weights and the optimiser state are reset, or read from `checkpoint`. The frozen weights are
    not loaded again.
    """
    if checkpoint:
        _check_fit(train_module.network, checkpoint)
    train_module.engine.restart(checkpoint.source() if checkpoint else meta_model.weights)
    if checkpoint:
        train_module.engine.load_moments(checkpoint)


def _check_fit(network: Network, checkpoint: Checkpoint) -> None:
    """Refuse a checkpoint whose tensors differ, in name or shape, from the network's trainable weights."""
    trained = {name: weight for name, weight in network.weights().items() if weight.requires_grad}
    wanted = {name: tuple(whole_shape(weight)) for name, weight in trained.items()}
    if differing := sorted(set(wanted.items()) ^ set(checkpoint.manifest.shapes.items())):
        raise UserError(
            f"This config trains other weights than {checkpoint.folder} holds, such as {differing[0][0]}. "
            "Export the run, and start a new one from the export."
        )
