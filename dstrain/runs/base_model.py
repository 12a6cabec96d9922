"""Open the base model that a run starts from, and build its network on the meta device."""

from dstrain.config.schema import Config, ModelConfig
from dstrain.methods.base import Method
from dstrain.models.hf.weight_files import WeightFiles, open_weights
from dstrain.models.meta_model import MetaModel, build_meta_model


def base_files(model: ModelConfig) -> WeightFiles | None:
    """Open the base model's weight files without reading the tensors. None if `model.init` is `random`."""
    return None if model.init == "random" else open_weights(model.name, model.revision)


def base_meta_model(config: Config, method: Method, files: WeightFiles | None) -> MetaModel:
    """Build the untrained network on the meta device, with the method's heads and an untrimmed vocabulary.

    `files`, from `base_files`, supplies the starting weights. With None they are random.
    """
    return build_meta_model(
        method.architecture,
        files,
        method.heads,
        seed=config.train.seed,
        dropout=config.model.dropout,
        adapter=config.model.adapter,
        prepare=method.prepare_network,
    )
