"""A rendered conversation, with the role of each character."""

from dataclasses import dataclass

import numpy as np

from dstrain.data.tokens import Role

TEMPLATE = -1
"""The owner of a character that belongs to no message."""


@dataclass(frozen=True)
class Script:
    """A rendered conversation, in which each character is template text, prompt, response or end of turn."""

    text: str
    roles: np.ndarray
    """The `Role` of each character of `text`."""
    owners: np.ndarray = None  # type: ignore[assignment]
    """The index of the message that each character belongs to, or `TEMPLATE`."""
    literal: np.ndarray = None  # type: ignore[assignment]
    """Whether each character is users' text, which forms no control token. By default, by its role."""

    def __post_init__(self) -> None:
        if self.owners is None:
            object.__setattr__(self, "owners", np.full(len(self.text), TEMPLATE, dtype=np.int32))
        if self.literal is None:
            object.__setattr__(self, "literal", (self.roles == Role.PROMPT) | (self.roles == Role.RESPONSE))

    @classmethod
    def of(cls, text: str, role: Role = Role.FRAME, owner: int = TEMPLATE) -> "Script":
        """Return a script of the template's own text, all of which has one role and one owner."""
        size = len(text)
        return cls(text, np.full(size, role, np.uint8), np.full(size, owner, np.int32), np.zeros(size, bool))

    def runs(self, *roles: Role) -> list[tuple[int, int]]:
        """Return the start and end of each stretch of characters that have one of `roles`.

        Example:
            >>> roles = np.array([Role.PROMPT, Role.FRAME, Role.RESPONSE, Role.RESPONSE])
            >>> Script("Q:ab", roles).runs(Role.PROMPT, Role.RESPONSE)
            [(0, 1), (2, 4)]
        """
        wanted = np.zeros(len(Role), dtype=bool)
        wanted[list(roles)] = True
        return stretches(wanted[self.roles])

    @property
    def reply_start(self) -> int:
        """Where the response that ends the script begins."""
        return (self.runs(Role.RESPONSE, Role.END) or [(0, 0)])[-1][0]

    def until(self, end: int) -> "Script":
        """Return the first `end` characters, with their roles."""
        return self[:end]

    def __getitem__(self, part: slice) -> "Script":
        return Script(self.text[part], self.roles[part], self.owners[part], self.literal[part])

    def __add__(self, other: "Script") -> "Script":
        pairs = zip(self.arrays, other.arrays, strict=True)
        return Script(self.text + other.text, *map(np.concatenate, pairs))

    @property
    def arrays(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """`roles`, `owners` and `literal`."""
        return self.roles, self.owners, self.literal


def stretches(mask: np.ndarray) -> list[tuple[int, int]]:
    """Return the start and end of each unbroken run of true values."""
    padded = np.zeros(len(mask) + 2, dtype=bool)
    padded[1:-1] = mask
    return [(start, end) for start, end in np.flatnonzero(padded[1:] != padded[:-1]).reshape(-1, 2).tolist()]


def common_start(one: str, other: str) -> str:
    """Return the longest text that both begin with."""
    differences = (place for place, pair in enumerate(zip(one, other, strict=False)) if pair[0] != pair[1])
    return one[: next(differences, len(other))]
