"""Shard a network and its AdamW optimiser over the ranks with DeepSpeed ZeRO-3, and run training steps."""

import math
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, redirect_stdout
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from dstrain.checkpoint.shards import MOMENTS, WEIGHT, Checkpoint, Snapshot, shard_range
from dstrain.config.schema import TrainConfig
from dstrain.distributed.ranks import Ranks
from dstrain.engine import internals
from dstrain.engine.collectives import Reducer
from dstrain.engine.ds_config import DeepSpeedConfig, ZeroSettings, config_for_deepspeed
from dstrain.engine.gathering import Gatherer
from dstrain.engine.internals import optimiser_shard, shard_of, whole_shape
from dstrain.engine.ordering import OrderedReducer
from dstrain.errors import UserError
from dstrain.kernels.linear import use_faster_matmuls
from dstrain.kernels.sdpa import without_cudnn_attention
from dstrain.storage.tensors import DTYPES, TensorSource

Result = TypeVar("Result")


class Engine:
    """One rank's ZeRO-3 engine, which runs forward passes, backward passes and optimiser steps.

    DeepSpeed holds the shards and updates them. `Gatherer` all-gathers the weights, and `Reducer`
    reduce-scatters the gradients. Build one with `start_engine`.

    Args:
        engine: The engine that `deepspeed.initialize` returned.
        params: Every sharded parameter, trained or frozen, under its name in checkpoints.
    """

    def __init__(
        self, engine: Any, network: nn.Module, params: Mapping[str, Any], settings: ZeroSettings, ranks: Ranks
    ) -> None:
        self.deepspeed, self._network, self._ranks = engine, network, ranks
        self._zero = zero = engine.optimizer
        self._trainable = {name: p for name, p in params.items() if p.requires_grad}
        self._updates = 0
        for flat in internals.master_weights(zero):  # AdamW creates its state only at the first update
            moments = {kind: torch.zeros_like(flat) for kind in MOMENTS}
            zero.optimizer.state[flat] = {"step": torch.zeros((), device=flat.device), **moments}

        store_shards = internals.replace_hooks(zero)
        self._gatherer = Gatherer(network, settings, ranks)
        dtype = DTYPES[settings.reduced_in]
        reducer = Reducer(ranks.size, dtype, settings.reduce_bucket, store_shards)
        self._reducer: Reducer | OrderedReducer = reducer
        self._hooks = [p.register_post_accumulate_grad_hook(self._reduce) for p in self._trainable.values()]
        if ranks.size > 1 and not getattr(network, "packs", True):  # a packed type's graph is always the same
            self._reducer = OrderedReducer(network, reducer, ranks.device)
            self._hooks += self._reducer.hooks
        self._gatherer.gather_persistent()

    def forward(self, work: Callable[[], Result]) -> Result:
        """Call `work`, which uses the network's layers, as one forward pass.

        Weights are all-gathered as they are used, and only during this call. It goes through DeepSpeed's own
        forward, which `backward` must follow, and through `Network.forward`, so that module hooks run.
        """
        with self._gatherer.forward(), without_cudnn_attention():
            return self.deepspeed(self._network, work)

    def independent_passes(self) -> AbstractContextManager[Callable[[], None]]:
        """Return a block in which each rank may `forward` other work, as `Gatherer.independent_passes`."""
        return self._gatherer.independent_passes()

    def backward(self, loss: Tensor) -> None:
        """Backpropagate a micro-batch's `loss`, and add its reduce-scattered gradient to the step's.

        Gradients are summed over micro-batches and ranks, not averaged, so `loss` must already be scaled as a
        share of the step's loss.
        """
        with self._gatherer.backward(), without_cudnn_attention():  # checkpointed layers run again
            # A loss that is not finite gets NaN gradients, so that DeepSpeed skips the update.
            self.deepspeed.backward(loss * torch.where(loss.isfinite(), 1, math.nan), scale_wrt_gas=False)
        with torch.no_grad():
            self._reducer.finish()

    def step(self, lr: float) -> float | None:
        """Clip the gradient and update the weights, and return the gradient's norm before clipping.

        If the gradient is not finite, the update is skipped and the result is None.
        """
        for group in self._zero.optimizer.param_groups:
            group["lr"] = lr
        self._gatherer.release_trainable()
        if internals.offloads_optimiser(self._zero) and self._ranks.device.type == "cuda":
            torch.cuda.current_stream().synchronize()  # gradients are still on their way to the host
        self.deepspeed.step()
        self._gatherer.gather_persistent()
        if not self.deepspeed.was_step_applied():
            return None
        self._updates += 1
        return float(self.deepspeed.get_global_grad_norm())

    def snapshot(self) -> Snapshot:
        """Return this rank's fp32 shards of weights and moments, as views that the next step will change."""
        tensors = {
            f"{kind}/{name}": optimiser_shard(self._zero, parameter, None if kind == WEIGHT else kind)
            for name, parameter in self._trainable.items()
            for kind in (WEIGHT, *MOMENTS)
        }
        shapes = {name: tuple(whole_shape(parameter)) for name, parameter in self._trainable.items()}
        return Snapshot(tensors, shapes, self._updates)

    def load_master_weights(self, weights: TensorSource) -> None:
        """Load the fp32 master weights. DeepSpeed copies them from the bf16 ones, which are rounded."""
        for name, parameter in self._trainable.items():
            _read_shard(optimiser_shard(self._zero, parameter, None), weights, name, self._ranks)

    def load_moments(self, checkpoint: Checkpoint) -> None:
        """Load Adam's moments and step count from a checkpoint written by any number of ranks."""
        self._updates = checkpoint.manifest.updates
        for state in self._zero.optimizer.state.values():
            state["step"].fill_(self._updates)
        for kind in MOMENTS:
            source = checkpoint.source(kind)
            for name, parameter in self._trainable.items():
                _read_shard(optimiser_shard(self._zero, parameter, kind), source, name, self._ranks)

    def restart(self, weights: TensorSource) -> None:
        """Begin another run on the same frozen weights: load the trained ones, and reset Adam."""
        self._gatherer.release_trainable()
        for name, parameter in self._trainable.items():
            _read_shard(shard_of(parameter), weights, name, self._ranks)
        self.load_master_weights(weights)
        self._gatherer.gather_persistent()
        self._updates = 0
        for state in self._zero.optimizer.state.values():
            for tensor in state.values():
                tensor.zero_()

    def close(self) -> None:
        """Remove the hooks from the network and destroy DeepSpeed's engine, so that memory can be freed."""
        for hook in self._hooks:
            hook.remove()
        self._gatherer.close()
        self.deepspeed.destroy()

    def _reduce(self, parameter: Any) -> None:
        gradient, parameter.grad = parameter.grad, None
        self._reducer.add(parameter, gradient.to_dense())


class _TrainableWeights(nn.Module):
    """The module that DeepSpeed is given: only the trainable weights, and no layers to put its hooks on."""

    def __init__(self, parameters: list[nn.Parameter]) -> None:
        super().__init__()
        self.weights = nn.ParameterList(parameters)

    def forward(self, network: nn.Module, work: Callable[[], Result]) -> Result:
        return network(work)


def start_engine(
    network: nn.Module,
    parameters: Mapping[str, nn.Parameter],
    weights: TensorSource,
    config: DeepSpeedConfig,
    train: TrainConfig,
    ranks: Ranks,
) -> Engine:
    """Shard a network that is on the meta device, load this rank's shards, and create the optimiser.

    Call on every rank, after `Ranks.connect`. Each rank reads only its own slice of each weight.

    Args:
        parameters: The network's parameters, under their names in `weights`. They are sharded in place.
        weights: The values to load.
        config: A DeepSpeed config that `ds_config_for` has completed.
        train: Supplies AdamW's settings.
    """
    deepspeed = internals.import_deepspeed(ranks.device)
    warnings.filterwarnings("ignore", "`torch.distributed", FutureWarning)  # DeepSpeed's, at every step
    deepspeed.init_distributed(torch.distributed.get_backend())
    dtype = torch.bfloat16 if config["bf16"]["enabled"] else torch.float32
    own_config = config_for_deepspeed(config)
    with _refusals_as_user_errors(deepspeed):
        partitioner = deepspeed.zero.Init(config_dict_or_path=own_config, dtype=dtype)
    settings = ZeroSettings.of(config, ranks.size)

    for name, parameter in parameters.items():
        internals.partition(partitioner, parameter, dtype)
        _read_shard(shard_of(parameter), weights, name, ranks)
    for buffer in network.buffers():
        buffer.data = buffer.data.to(ranks.device)
    if ranks.device.type == "cpu":
        use_faster_matmuls(network, dtype)

    trained = [parameter for parameter in parameters.values() if parameter.requires_grad]
    model, optimizer = _TrainableWeights(trained), _adamw(trained, train)
    with _refusals_as_user_errors(deepspeed):
        started, *_ = deepspeed.initialize(
            model=model, optimizer=optimizer, config=own_config, dist_init_required=False
        )
    engine = Engine(started, network, parameters, settings, ranks)
    if dtype != torch.float32:
        engine.load_master_weights(weights)
    return engine


def check_ds_config(config: DeepSpeedConfig, device: torch.device) -> None:
    """Raise `UserError` for a completed config that DeepSpeed would refuse. This needs no ranks."""
    with redirect_stdout(sys.stderr):  # DeepSpeed prints as it loads
        deepspeed = internals.import_deepspeed(device)
        with _refusals_as_user_errors(deepspeed):
            deepspeed.DeepSpeedConfig(config_for_deepspeed(config))


@contextmanager
def _refusals_as_user_errors(deepspeed: Any) -> Iterator[None]:
    try:
        yield
    except (ValueError, AssertionError, deepspeed.DeepSpeedConfigError) as error:
        raise UserError(f"DeepSpeed refuses its config: {' '.join(str(error).split())[:300]}") from None


def _read_shard(shard: Tensor, source: TensorSource, name: str, ranks: Ranks) -> None:
    """Fill `shard` with this rank's slice of the tensor `name`, and zero its padding."""
    start, stop = shard_range(math.prod(source.shapes[name]), ranks.rank, ranks.size)
    if stop > start:
        shard.data[: stop - start].copy_(source.read(name, start, stop))
    shard.data[stop - start :].zero_()


def _adamw(parameters: list[Any], train: TrainConfig) -> torch.optim.AdamW:
    """Build a fused AdamW with no weight decay on vectors, such as biases and norms."""
    # With the largest first, the embedding fills a sub-group alone.
    parameters = sorted(parameters, key=lambda parameter: -whole_shape(parameter).numel())
    groups = [
        {"params": [p for p in parameters if len(whole_shape(p)) > 1], "weight_decay": train.weight_decay},
        {"params": [p for p in parameters if len(whole_shape(p)) <= 1], "weight_decay": 0.0},
    ]
    filled = [group for group in groups if group["params"]]
    return torch.optim.AdamW(filled, lr=train.lr, betas=train.betas, eps=train.eps, fused=True)
