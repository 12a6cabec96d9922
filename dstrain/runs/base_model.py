"""The model that a run starts from."""

from dstrain.config.schema import Config, ModelConfig
from dstrain.methods.base import Method
from dstrain.models.hf.weight_files import WeightFiles, open_weights
from dstrain.models.meta_model import MetaModel, build_meta_model


def base_files(model: ModelConfig) -> WeightFiles | None:
    """The base model's weights, unread, or None for a model that starts at random."""
    return None if model.init == "random" else open_weights(model.name, model.revision)


def base_meta_model(config: Config, method: Method, files: WeightFiles | None) -> MetaModel:
    """The network as it is before the first step, with its whole vocabulary."""
    return build_meta_model(
        method.architecture,
        files,
        method.heads,
        seed=config.train.seed,
        dropout=config.model.dropout,
        adapter=config.model.adapter,
        prepare=method.prepare_network,
    )
