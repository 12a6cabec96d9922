"""Show what a config would train on."""

from dstrain.config.arguments import check_at_least, checked
from dstrain.config.loading import ConfigSource, Overrides
from dstrain.preflight.checks import checked_spec
from dstrain.preflight.inputs import open_config
from dstrain.preflight.preview import Preview, preview_of


@checked
def preview(
    config: ConfigSource,
    overrides: Overrides = (),
    *,
    examples: int = 3,
    ranks: int = 1,
    accept_changes: bool = False,
) -> Preview:
    """Tokenise a config's data and describe what would be trained on, without loading the model's weights.

    It raises the `UserError` that `dstrain.train` or `dstrain.train_experts` would raise before loading them.

    Args:
        config: A YAML file, a bundled recipe's name, or a dict of the same settings.
        overrides: Settings to change, each as `"section.key=value"` with a YAML value, or a dict such as
            `{"data.train": rows}`.
        examples: The number of examples to show token by token, taken from each source in turn.
        ranks: The number of ranks to work out the packing and the load balance for. No process is started.
        accept_changes: Go on although the config or the data differs from that of the run in `output`.

    Returns:
        A `Preview`, with the sources, the sample examples and their loss weights, and statistics of the
        lengths and the steps.

    Example:
        >>> from dstrain.api.preview import preview
        >>> found = preview("my.yaml", examples=1)
        >>> found.sources[0].examples, found.steps.total, len(found.samples)
        (16, 100, 1)
    """
    check_at_least(0, examples=examples)
    check_at_least(1, ranks=ranks)
    with open_config(config, overrides) as loaded:
        return preview_of(checked_spec(loaded, ranks, accept_changes), examples, ranks)
