"""Put a task's definition and exemplars before each of its instances."""

import bisect
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

from xxhash import xxh3_64_intdigest

from dstrain.config.instructions import Instructions
from dstrain.data.example import Example, Exemplar
from dstrain.data.tokens import LAYOUT_FLAGS, Layout, Tokens

_POOL_ROWS = 32


@dataclass(frozen=True)
class Prompter:
    """Rewrites an example's prompt with the definition and exemplars that `Instructions` asks for.

    Random choices are hashes of the seed and the prompt, so they do not depend on the order of the rows.
    """

    settings: Instructions
    pools: Mapping[str | None, Sequence[Exemplar]] = field(default_factory=dict)
    """For each task, a random sample of its rows, to draw exemplars from."""

    def informed_by(self, examples: Iterable[Example]) -> Self:
        """Return a copy whose `pools` are sampled from `examples`, by their text and not their order."""
        if self.settings.exemplar == "none" and not self.settings.positives:
            return self
        drawn: dict[str | None, list[tuple[int, Exemplar]]] = defaultdict(list)
        for example in (example for example in examples if example.weight and not example.is_text):
            pool, entry = drawn[example.task], (self._draw("pool", example), example.as_exemplar())
            if entry not in pool:
                bisect.insort(pool, entry)
                del pool[max(_POOL_ROWS, self.settings.positives + 2) :]
        return replace(self, pools={task: [row for _, row in pool] for task, pool in drawn.items()})

    def __call__(self, example: Example) -> Example:
        """Return the example with its full prompt, and with `shorter_prompts` that have fewer exemplars."""
        if example.is_text:
            return example
        exemplars = self._exemplars(example)
        prompts = [self._prompt(example, exemplars[:count]) for count in range(len(exemplars), -1, -1)]
        response, references = example.response, example.references
        if self.settings.random_reference and references:
            response = references[self._draw("reference", example) % len(references)]
        passages = example.card.passages(example.instance) if example.card else example.passages
        shorter = tuple(prompts[1:])
        return replace(
            example, prompt=prompts[0], shorter_prompts=shorter, response=response, passages=passages
        )

    def _prompt(self, example: Example, exemplars: list[str]) -> str:
        if example.card is None:
            return "".join([*exemplars, example.prompt])
        return example.card.prompt(example.instance, exemplars, self.settings.definition)

    def _exemplars(self, example: Example) -> list[str]:
        settings, card = self.settings, example.card
        own = example.as_exemplar().input
        others = [row for row in self.pools.get(example.task, ()) if row.input != own]
        positives = list((card and card.positives) or others)[: settings.positives]
        others = [row for row in others if row not in positives]
        if others and settings.exemplar != "none":
            turn = self._draw("exemplar", example) if settings.exemplar == "instance" else 0
            positives.append(others[turn % len(others)])
        kinds = {"Positive": positives, "Negative": card.negatives[: settings.negatives] if card else ()}
        return [
            exemplar.shown(f"{kind} Example {number}", settings.explanations)
            for kind, exemplars in kinds.items()
            for number, exemplar in enumerate(exemplars, 1)
        ]

    def _draw(self, purpose: str, example: Example) -> int:
        return xxh3_64_intdigest(f"{purpose} {example.prompt}".encode(), self.settings.seed)


def shortened(
    examples: Sequence[Example], lay_out: Callable[[Sequence[Example]], list[Tokens]], limit: int
) -> list[Example]:
    """Return each example with as many of its exemplars as fit into `limit` tokens.

    `lay_out` tokenises examples. One that is too long even without exemplars is returned without them.
    """
    fitted, waiting = list(examples), list(range(len(examples)))
    while waiting := [index for index in waiting if fitted[index].shorter_prompts]:
        lengths = map(len, lay_out([fitted[index] for index in waiting]))
        waiting = [index for index, length in zip(waiting, lengths, strict=True) if length > limit]
        for index in waiting:
            prompt, *shorter = fitted[index].shorter_prompts
            fitted[index] = replace(fitted[index], prompt=prompt, shorter_prompts=tuple(shorter))
    return fitted


@dataclass(frozen=True)
class InstructedLayout:
    """A `Layout` that adds the definition and the exemplars that fit, and then applies `layout`."""

    layout: Layout
    prompter: Prompter
    max_length: int

    @property
    def fingerprint(self) -> str:
        return f"{self.layout.fingerprint} {self.prompter.settings.model_dump_json()}"

    def informed_by(self, examples: Iterable[Example]) -> Self:
        """Return a copy that draws its exemplars from `examples`."""
        return replace(self, prompter=self.prompter.informed_by(examples))

    def __call__(self, examples: Sequence[Example]) -> list[Tokens]:
        return self.layout(shortened(list(map(self.prompter, examples)), self.layout, self.max_length))

    def __getattr__(self, name: str) -> Any:
        """Pass on whichever optional parts of a `Layout` the wrapped one has."""
        if name not in ("finish", "notes", "tokenizer", *LAYOUT_FLAGS):
            raise AttributeError(name)
        return getattr(self.layout, name)


def without_exemplars(example: Example, layout: Layout) -> tuple[Example, Layout]:
    """Return an over-long example as `layout` ends up writing it, and the layout that then tokenises it.

    A `Prompter` draws by the prompt's text, so it must not see a prompt that has been cut.
    """
    if not isinstance(layout, InstructedLayout):
        return example, layout
    example = layout.prompter(example)
    prompt = (example.prompt, *example.shorter_prompts)[-1]
    return replace(example, prompt=prompt, shorter_prompts=()), layout.layout
