"""Find a method by its name."""

import pkgutil
from typing import Any

from dstrain.config.schema import MethodConfig
from dstrain.errors import UserError, did_you_mean, first_line
from dstrain.methods.base import Method
from dstrain.models.hf.architecture import Architecture

BUILT_IN = {
    "bilevel": "dstrain.methods.bilevel.method:Bilevel",
    "cmlm": "dstrain.methods.cmlm.method:Cmlm",
    "diffusion": "dstrain.methods.diffusion.method:Diffusion",
    "sft": "dstrain.methods.sft.method:Sft",
}

UNTUNED: dict[str, dict[str, Any]] = {
    "masked": {"name": "diffusion", "length_weight": 0, "names_roles": False},
    "causal": {"name": "sft"},
    "seq2seq": {"name": "sft"},
}
"""For each family, the `method` section with which a model that dstrain did not train generates."""


def untuned_method(architecture: Architecture) -> dict[str, Any]:
    """Return the `method` section for a model that dstrain did not train, which may be a diffusion model."""
    return {"name": "diffusion"} if architecture.diffusion else UNTUNED[architecture.family]


def recorded_method(values: dict[str, Any]) -> MethodConfig:
    """Parse an export's `method` section. One from before `names_roles` was trained without the roles."""
    config = MethodConfig.parse(values)
    if "names_roles" in method_class(config.name).Settings.model_fields:
        return MethodConfig.parse({"names_roles": False, **values})
    return config


def method_class(name: str) -> type[Method]:
    """Import a method's class by its name in a config. An unknown name raises `UserError`.

    Args:
        name: A built-in method's name, or `package.module:Class`.

    Returns:
        The subclass of `Method`.

    Example:
        >>> from dstrain.methods.registry import method_class
        >>> method_class("sft").families
        ('causal', 'seq2seq')
    """
    if name not in BUILT_IN and ":" not in name:
        raise UserError(f"There is no method '{name}'. {did_you_mean(name, BUILT_IN)}")
    try:
        found = pkgutil.resolve_name(BUILT_IN.get(name, name))
    except (ImportError, AttributeError, ValueError) as error:
        raise UserError(f"Cannot import the method {name}: {first_line(error)}.") from None
    if not (isinstance(found, type) and issubclass(found, Method)):
        raise UserError(f"The method {name} must be a subclass of dstrain.methods.base.Method.")
    return found


def create_method(config: MethodConfig, architecture: Architecture, max_length: int | None) -> Method:
    """Instantiate the method that a config names, after checking its settings and the model's family.

    Args:
        config: The config's `method` section.
        architecture: The model's config and tokenizer.
        max_length: The config's `data.max_length`, or None for the model's default.

    Returns:
        The `Method`.

    Example:
        >>> from dstrain.config.schema import MethodConfig
        >>> from dstrain.methods.registry import create_method
        >>> from dstrain.models.hf.architecture import load_architecture
        >>> config = MethodConfig.parse({"name": "sft", "prompt_weight": 0.5})
        >>> create_method(config, load_architecture("HuggingFaceTB/SmolLM2-135M"), 64).settings.prompt_weight
        0.5
    """
    if (
        "name" not in config.model_fields_set
        and architecture.family == "causal"
        and not architecture.diffusion
    ):
        raise UserError(
            f"{architecture.name} is a causal language model, so the config must name its method: "
            "method.name=sft to tune it as it is, or method.name=diffusion to make it a diffusion model."
        )
    found = method_class(config.name)
    settings = found.Settings.parse(config.settings, "method")
    if architecture.family not in found.families:
        raise UserError(
            f"The method '{config.name}' needs a {' or '.join(found.families)} language model, but "
            f"{architecture.name} is a {architecture.family} one. Change model.name or method.name."
        )
    if architecture.diffusion and not issubclass(found, method_class("diffusion")):
        if architecture.family == "causal":
            raise UserError(
                f"{architecture.name} is a diffusion model, which '{config.name}' would take for causal. "
                "Set method.name=diffusion."
            )
        del architecture.config.diffusion  # this method makes another kind of model of it
    return found(settings, architecture, architecture.checked_max_length(max_length))
