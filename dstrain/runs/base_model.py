"""Open the base model that a run starts from, and build its network on the meta device."""

import logging
from collections.abc import Collection

from dstrain.config.schema import Config, ModelConfig
from dstrain.methods.base import Method
from dstrain.models.adapters.lora import adapted_layers
from dstrain.models.hf.added_tokens import add_tokens
from dstrain.models.hf.architecture import Architecture, load_architecture
from dstrain.models.hf.generation import add_stops, read_generation
from dstrain.models.hf.hub import GENERATION_FILE
from dstrain.models.hf.positions import stretch_config
from dstrain.models.hf.warning import warn_once
from dstrain.models.hf.weight_files import WeightFiles, open_weights
from dstrain.models.meta_model import MetaModel, build_meta_model

log = logging.getLogger(__name__)


def base_architecture(model: ModelConfig) -> Architecture:
    """Read the base model's config, and give it the positions and the tokens that `model` asks for."""
    architecture = load_architecture(model.name, model.revision)
    if whole := architecture.multimodal:
        left_out = ", ".join(whole.other_parts) or "the rest"
        warn_once(
            log,
            f"{model.name} is multimodal. Only its text model is trained, and a full export holds only that, "
            f"as a {architecture.config.model_type} model. Left out: {left_out}.",
        )
    add_tokens(architecture, model.add_tokens)
    if model.max_positions:
        stretch_config(architecture, model.max_positions)
    return architecture


def base_files(model: ModelConfig) -> WeightFiles | None:
    """Open the base model's weight files without reading the tensors. None if `model.init` is `random`."""
    return None if model.init == "random" else open_weights(model.name, model.revision)


def base_meta_model(
    config: Config, method: Method, files: WeightFiles | None, trained: Collection[str] = ()
) -> MetaModel:
    """Build the untrained network on the meta device, with the method's heads and an untrimmed vocabulary.

    `files`, from `base_files`, supplies the starting weights. With None they are random. `trained` names a
    checkpoint's weights: LoRA then adapts the same layers, whatever its targets stand for today.

    This also notes in the architecture what an export will need: the files' layout, and the stop tokens.
    """
    folder, generation = method.architecture.folder, method.architecture.generation
    if (folder / GENERATION_FILE).is_file():  # it comes with the weights if only the tokenizer was cached
        generation.update(read_generation(folder))
    add_stops(generation, method.stop_ids)
    adapter = config.model.adapter
    if adapter and (layers := adapted_layers(trained)):
        adapter = adapter.model_copy(update={"targets": layers})
    if adapter and (added := method.architecture.added_ids):
        adapter = adapter.model_copy(update={"tokens": (*adapter.tokens, *added)})
    return build_meta_model(
        method.architecture,
        files,
        method.heads,
        seed=config.train.seed,
        dropout=config.model.dropout,
        adapter=adapter,
        prepare=method.prepare_network,
    )
