"""Show what a config would train on."""

from collections.abc import Iterable

from dstrain.config.loading import ConfigSource, load_config
from dstrain.preflight.preview import Preview, preview_of
from dstrain.training.spec import build_run_spec


def preview(
    config: ConfigSource, overrides: Iterable[str] = (), *, examples: int = 3, ranks: int = 1
) -> Preview:
    return preview_of(build_run_spec(load_config(config, overrides)), examples, ranks)
