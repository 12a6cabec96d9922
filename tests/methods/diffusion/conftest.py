import pytest

from dstrain.inference.model import Model
from tests import tiny
from tests.loading import untrained


@pytest.fixture(scope="session")
def diffusion_config(make_config, lm, masked_model):
    """A config for a tiny model of a given type. `method` is the inside of that section, in YAML."""

    def make(kind, method="", *overrides, output="unused"):
        folder = masked_model(kind) if kind in tiny.MASKED_TYPES else lm(kind)
        name = "" if "name:" in method else "name: diffusion, "
        return make_config(output, f"model.name={folder}", f"method={{{name}{method}}}", *overrides)

    return make


@pytest.fixture(scope="session")
def diffusion(diffusion_config):
    """That config's model before any training, unsharded."""
    return lambda *arguments: Model(*untrained(diffusion_config(*arguments)))
