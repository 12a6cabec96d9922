"""Render a `Preview` for the terminal. Without colour, brackets mark the scored tokens."""

import io
import sys
import unicodedata
from collections.abc import Iterator
from itertools import groupby, pairwise

from rich.console import Console
from rich.text import Text

from dstrain.data.tally import ADDED_CHUNK, ADDED_PART, ADDED_TURN
from dstrain.preflight.preview import Lengths, Preview, Sample, SampleCut, SourceReport, Steps

Line = str | Text

RUN_EDGE = 40
"""The tokens shown at either end of a long run that has one loss weight. The middle is left out."""
BAR_WIDTH = 40
MASK_STYLE = "black on magenta"
CUT_STYLE = "white on red"
_SHADES = {  # neighbouring tokens alternate between two styles, so that their boundaries show
    "not scored": ("dim", "dim underline"),
    "weight below 1": ("black on yellow", "black on bright_yellow"),
    "weight 1": ("black on green", "black on bright_green"),
    "weight above 1": ("black on cyan", "black on bright_cyan"),
}


def print_preview(preview: Preview, full: bool) -> None:
    """Print a preview's sources, examples, lengths and steps. With `full`, no example is abridged."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # the locale may not cover the data's script
    console = Console(highlight=False, soft_wrap=True)
    colour = console.color_system is not None and not console.no_color
    sections = {
        "Data": [line for source in preview.sources for line in _source(source)],
        "Examples": list(_examples(preview.samples, colour, full)),
        "The first truncated example": [
            line for own in preview.truncated for line in _sample(own, colour, full)
        ],
        "Lengths": list(_lengths(preview.lengths, "#" if console.options.ascii_only else "█")),
        "Steps": list(_steps(preview.steps)),
    }
    for title, lines in sections.items():
        if lines:
            console.print(title, style="bold")
            for line in lines:
                console.print(Text.assemble("  " if line else "", line))
            console.print()


def _visible(text: str) -> str:
    """Escape a text's control characters, so that the terminal obeys none of them."""
    hidden = ("Cc", "Cs", "Zl", "Zp")
    return "".join(ascii(char)[1:-1] if unicodedata.category(char) in hidden else char for char in text)


def _source(source: SourceReport) -> Iterator[Line]:
    facts = [f"{source.examples:,} example{'s' * (source.examples != 1)}"]
    if source.tasks:
        facts.append(f"{source.tasks:,} task{'s' * (source.tasks != 1)}")
    if source.purpose == "train" and source.share < 1:
        facts.append(f"{source.share:.1%} of an epoch, each example {source.passes:.3g} times")
    yield Text.assemble((f"{source.purpose}: ", "bold"), _visible(source.path), f" ({', '.join(facts)})")
    if not source.path.endswith(source.files[0]):
        more = f" and {len(source.files) - 2:,} more" if len(source.files) > 2 else ""
        yield _visible(f"  from {', '.join(source.files[:2])}{more}")
    for layout in source.layouts:
        yield _visible(f"  read as {layout}")
    losses = source.samples.keys() - {ADDED_TURN, ADDED_CHUNK, ADDED_PART}
    for reason, count in source.counts.items():
        yield Text(f"  {count:,} {reason}", "yellow" if reason in losses else "")
        for row in source.samples.get(reason, ()):
            yield Text(f"      {_visible(row)}", "dim")
    if not losses and source.purpose == "train":
        yield "  0 dropped, 0 truncated"


def _examples(samples: list[Sample], colour: bool, full: bool) -> Iterator[Line]:
    if not samples:
        return
    kinds = {_kind(weight) for sample in samples for weight in sample.weights}
    legend = [Text(kind, shades[0]) for kind, shades in _SHADES.items() if kind in kinds]
    if any(sample.masked for sample in samples):
        legend.append(Text("masked in this draw", MASK_STYLE))
    yield Text("  ").join(legend) if colour else "[[weight: scored text]]; the rest is not scored"
    for sample in samples:
        yield ""
        yield from _sample(sample, colour, full)


def _sample(sample: Sample, colour: bool, full: bool) -> Iterator[Line]:
    scored = sum(weight > 0 for weight in sample.weights)
    yield Text(f"{_visible(sample.origin)} ({len(sample.pieces):,} tokens, {scored:,} scored)", "bold")
    yield Text("loss   ") + _tokens(sample, None, colour, full)
    if sample.masked:
        yield Text("noise  ") + _tokens(sample, sample.masked, colour, full)


def _kind(weight: float) -> str:
    if weight in (0, 1):
        return "weight 1" if weight else "not scored"
    return "weight below 1" if weight < 1 else "weight above 1"


def _tokens(sample: Sample, masked: list[bool] | None, colour: bool, full: bool) -> Text:
    """Show the tokens. The loss line marks each cut, and is abridged only between them."""
    text, cuts = Text(), [] if masked else sample.cuts
    for start, end in pairwise([0, *(cut.place for cut in cuts), len(sample.pieces)]):
        text += _stretch(sample, range(start, end), masked, colour, full)
        if cuts:
            text.append(_cut_mark(cuts[0]), CUT_STYLE)
            cuts = cuts[1:]
    return text


def _cut_mark(cut: SampleCut) -> str:
    plural = "s" * (cut.size != 1)
    what = f"earlier turn{plural}" if cut.part == "turns" else f"token{plural} of the {cut.part}"
    return f"<<cut: {cut.size:,} {what}>>"


def _stretch(sample: Sample, places: range, masked: list[bool] | None, colour: bool, full: bool) -> Text:
    text = Text()
    for weight, run in groupby(places, sample.weights.__getitem__):
        bracketed = weight and not (colour or masked)
        # The loss line above has already shown the unscored tokens, so the noise line shows fewer.
        edge = RUN_EDGE // 10 if masked and not weight else RUN_EDGE
        text.append(f"[[{weight:g}:" if bracketed else "")
        for place in _abridged(list(run), None if full else edge):
            if isinstance(place, str):
                text.append(place, "italic")
            elif masked and masked[place]:
                text.append(" " * sample.pieces[place].startswith(" ")).append("[?]", MASK_STYLE)
            else:
                text.append(
                    _visible(sample.pieces[place]), _SHADES[_kind(0 if masked else weight)][place % 2]
                )
        text.append("]]" if bracketed else "")
    return text


def _abridged(places: list[int], edge: int | None) -> list[int | str]:
    if edge is None or len(places) < 2 * edge + 10:
        return [*places]
    return [*places[:edge], f" ... {len(places) - 2 * edge:,} tokens ... ", *places[-edge:]]


def _lengths(lengths: Lengths, block: str) -> Iterator[Line]:
    tallest = max(count for _, _, count in lengths.histogram)
    yield f"{'tokens':>11}{'examples':>12}"
    for shortest, longest, count in lengths.histogram:
        span = f"{shortest}-{longest}" if longest > shortest else str(longest)
        bar = block * max(round(BAR_WIDTH * count / tallest), count > 0)
        yield Text.assemble(f"{span:>11}{count:>12,}", (f"  {bar}".rstrip(), "blue"))
    yield (
        f"{lengths.tokens:,} tokens in all; median {lengths.median:,}, 95th percentile {lengths.p95:,}, "
        f"longest {lengths.longest:,} (max_length {lengths.limit:,})"
    )
    if lengths.mean_prompt:  # plain text has no instruction
        yield (
            f"Instruction to output length: {lengths.prompt_to_response:.2f} "
            f"({lengths.mean_prompt:,.1f} to {lengths.mean_response:,.1f} tokens on average)"
        )


def _steps(steps: Steps) -> Iterator[Line]:
    epochs = steps.total / steps.per_epoch
    yield f"{steps.per_epoch:,} steps per epoch; the run has {steps.total:,} ({epochs:,.2f} epochs)"
    yield (
        f"A step has {steps.examples:,.0f} examples and {steps.tokens:,.0f} tokens, "
        f"in {steps.micro_batches:,.1f} micro-batches a rank"
    )
    yield f"Packing efficiency in attention: {steps.packing:.1%} ({steps.unpacked:.1%} with padding alone)"
    if steps.ranks > 1:
        yield f"Balance over {steps.ranks:,} ranks: {steps.balance:.1%}"
