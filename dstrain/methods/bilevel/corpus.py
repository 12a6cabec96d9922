"""The meta-train corpus, whose examples have placeholder tokens where the learned instruction will go."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import xxhash

from dstrain.data.corpus import Corpus, Portion
from dstrain.data.example import Exemplar
from dstrain.data.tokenizer import Tokenizer
from dstrain.data.tokens import Role, Tokens
from dstrain.errors import UserError
from dstrain.methods.bilevel.settings import BilevelSettings

EXEMPLAR_TOKENS = 128
"""The token limit for an exemplar in a prompt, and for an instance that the `ic` parameterisation reads."""
BLANK = Exemplar("", "")
"""The exemplar without text that `offer_blank` adds to each task's candidates."""


@dataclass(frozen=True)
class Prefixed(Tokens):
    """A meta-train example's tokens, with positions reserved before the prompt for the instruction."""

    prefix: range = range(0)
    """The reserved positions. They hold padding until `Instruction.fill` puts the instruction in."""
    task: int = 0
    """The index of the example's task in `MetaTrain.tasks`."""
    instance: Sequence[int] = ()
    """For `ic`: the ids of the example's own input and output."""
    own: int = -1
    """The index of the candidate with this example's input, which would give the answer away. -1 if none."""


@dataclass(frozen=True)
class Candidates:
    """The exemplars among which the extractor chooses for one task."""

    exemplars: list[Exemplar]
    shown: list[list[int]]
    """Each exemplar's ids as they appear in the model's prompt."""
    instances: list[list[int]]
    """Each exemplar's ids as the `ic` parameterisation reads them: just the input and the output."""

    @property
    def longest(self) -> int:
        """The length of the longest of `shown`, which each of the task's examples must reserve."""
        return max(map(len, self.shown))


class MetaTrain(Corpus):
    """The examples of the meta-train tasks, as `Prefixed` tokens, and each task's candidate exemplars.

    An example reserves `prefix_length` positions for an embedder, or the length of its task's longest
    candidate for an extractor. The candidates are drawn once, keyed on `seed` and the task's index.
    `meta_test` is held here so that the fingerprint and the used ids cover it too.
    """

    def __init__(
        self,
        portions: Sequence[Portion],
        meta_test: Corpus,
        settings: BilevelSettings,
        tokenizer: Tokenizer,
        seed: int,
    ) -> None:
        super().__init__(portions)
        self.meta_test = meta_test
        self._settings, self._tokenizer, self._seed = settings, tokenizer, seed
        stock = tokenizer.stock
        self.padding: int = stock.eos_token_id if stock.pad_token_id is None else stock.pad_token_id
        names = [np.array(p.entry.manifest.tasks, dtype=object)[p.column("task")] for p in self.portions]
        tasks, self._task_of = np.unique(np.concatenate(names), return_inverse=True)
        self.tasks: list[str] = tasks.tolist()
        by_task = np.argsort(self._task_of, kind="stable")
        self.members = np.split(by_task, np.bincount(self._task_of).cumsum()[:-1])
        """For each task, the indices of its examples."""
        self.candidates = list(map(self._draw_candidates, range(len(tasks)))) if settings.extracts else []
        room = [offer.longest for offer in self.candidates] or [settings.prefix_length] * len(tasks)
        self._room = np.array(room)[self._task_of]
        self.lengths = self.lengths + self._room

    def __getitem__(self, index: int) -> Prefixed:
        tokens, task, room = super().__getitem__(index), int(self._task_of[index]), int(self._room[index])
        start, exemplar = int(np.argmax(tokens.roles == Role.PROMPT)), self.example(index).as_exemplar()
        offered = self.candidates[task].exemplars if self.candidates else []
        itself = (place for place, row in enumerate(offered) if row != BLANK and row.input == exemplar.input)
        return Prefixed(
            np.insert(tokens.ids, start, [self.padding] * room),
            np.insert(tokens.roles, start, [Role.FRAME] * room),
            prefix=range(start, start + room),
            task=task,
            weight=tokens.weight,
            instance=self._instances([exemplar])[0] if self._settings.parameterization == "ic" else (),
            own=next(itself, -1),
        )

    @cached_property
    def fingerprint(self) -> str:
        shown = [offer.shown for offer in self.candidates]
        digest = xxhash.xxh3_128(repr([super().fingerprint, self.meta_test.fingerprint, shown]).encode())
        digest.update(self._task_of.astype("<i8").tobytes())
        return digest.hexdigest()

    def used_ids(self) -> np.ndarray:
        shown = {token for offer in self.candidates for ids in offer.shown for token in ids}
        return np.union1d(np.union1d(super().used_ids(), self.meta_test.used_ids()), [self.padding, *shown])

    def _draw_candidates(self, task: int) -> Candidates:
        """Draw up to `settings.candidates` exemplars with distinct inputs from the task's own rows."""
        chance, rows = np.random.RandomState([self._seed, task]), {}
        for index in chance.permutation(self.members[task]):
            exemplar = self.example(index).as_exemplar()
            rows[exemplar.input] = exemplar
            if len(rows) + self._settings.offer_blank == self._settings.candidates:
                break
        if len(rows) + self._settings.offer_blank < 2:
            raise UserError(
                f"The task {self.tasks[task]} has only one input, so the extractor has no other row to show "
                "before it. Add rows to that task, or leave it out."
            )
        offered = list(rows.values())
        if self._settings.offer_blank:  # at a random index, since the first candidate wins a tie
            offered.insert(chance.randint(len(rows) + 1), BLANK)
        shown = self._encode([row.shown("Positive Example") for row in offered])
        return Candidates(offered, shown, self._instances(offered))

    def _instances(self, rows: Sequence[Exemplar]) -> list[list[int]]:
        return self._encode([f"Input: {row.input} Output: {row.output}" for row in rows])

    def _encode(self, texts: Sequence[str]) -> list[list[int]]:
        return [ids[:EXEMPLAR_TOKENS] for ids in self._tokenizer.encode(texts)]
