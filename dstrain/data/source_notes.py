"""Tell the user how the sources were read, and what their rows lost."""

import logging
from collections import defaultdict
from collections.abc import Sequence

from dstrain.data.lost_text import LOST_TEXT
from dstrain.data.portion import Portion
from dstrain.data.tally import UNFIT, WARNED
from dstrain.errors import UserError

log = logging.getLogger(__name__)


def check_usable(portion: Portion) -> None:
    """Refuse a source of which no example is left."""
    if len(portion):
        return
    tally = portion.entry.manifest.tally
    advice = " Raise data.max_length, or lower data.max_response_length." * ("length" in tally.summary)
    advice += "".join(f" {first}" for first in tally.samples.get(UNFIT, [])[:1])
    raise UserError(f"{portion.source.path} has no row to train on ({tally.summary}).{advice}")


def report_sources(portions: Sequence[Portion]) -> None:
    """Log one line for each kind of note rather than each source, since a mixture can have thousands."""
    warnings, reasons, layouts = (defaultdict[str, list[Portion]](list) for _ in range(3))
    for portion in portions:
        manifest = portion.entry.manifest
        for warning in manifest.warnings:
            warnings[warning].append(portion)
        for reason in filter(manifest.tally.counts.__contains__, (*WARNED, *LOST_TEXT)):
            reasons[reason].append(portion)
        layouts["; ".join(manifest.layouts)].append(portion)
    for warning, group in warnings.items():
        log.warning(f"{_names(group)}: {warning}")
    for reason, group in reasons.items():
        log.warning((_lost if reason in LOST_TEXT else _counted)(reason, group))
    for layout, group in layouts.items():
        log.info(f"{_names(group)}: read as {layout}")


def _names(portions: Sequence[Portion]) -> str:
    return portions[0].source.path + f" and {len(portions) - 1:,} more" * (len(portions) > 1)


def _counted(reason: str, portions: Sequence[Portion]) -> str:
    tallies = [portion.entry.manifest.tally for portion in portions]
    count = sum(tally.counts[reason] for tally in tallies)
    return f"{_names(portions)}: {count:,} {reason}. The first is {tallies[0].samples[reason][0]}"


def _lost(reason: str, portions: Sequence[Portion]) -> str:
    """Describe the source that loses the largest share, which a total would hide."""
    worst = max(portions, key=lambda p: p.entry.manifest.tally.counts[reason] / p.entry.manifest.rows)
    rows, tally = worst.entry.manifest.rows, worst.entry.manifest.tally
    count = tally.counts[reason]
    share = f"{count / rows:.1%}" if count / rows >= 0.001 else "under 0.1%"
    elsewhere = sum(portion.entry.manifest.tally.counts[reason] for portion in portions) - count
    others = f", and {elsewhere:,} in other sources, which `dstrain preview` lists" * bool(elsewhere)
    return (
        f"{worst.source.path}: {count:,} of {rows:,} rows ({share}) {reason}{others}. "
        f"The first is {tally.samples[reason][0]}. "
        "To keep that text, use another model, or add its characters with model.add_tokens."
    )
