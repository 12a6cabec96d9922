"""Open the base model that a run starts from, and build its network on the meta device."""

from dstrain.config.schema import Config, ModelConfig
from dstrain.methods.base import Method
from dstrain.models.hf.architecture import Architecture, load_architecture
from dstrain.models.hf.positions import stretch_config
from dstrain.models.hf.weight_files import WeightFiles, open_weights
from dstrain.models.meta_model import MetaModel, build_meta_model


def base_architecture(model: ModelConfig) -> Architecture:
    """Read the base model's config, and give it the positions that `model.max_positions` asks for."""
    architecture = load_architecture(model.name, model.revision)
    if model.max_positions:
        stretch_config(architecture, model.max_positions)
    return architecture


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
