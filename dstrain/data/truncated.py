"""An example's tokens after truncation, with the place of each cut."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from dstrain.data.example import Cut, CutPart
from dstrain.data.tokens import Role, Tokens


@dataclass(frozen=True)
class Truncated:
    """The tokens that are kept, and what was cut from between them."""

    tokens: Tokens
    cuts: tuple[Cut, ...] = ()

    def __len__(self) -> int:
        return len(self.tokens)

    @property
    def cuttable(self) -> np.ndarray:
        """A boolean mask of the text before or between responses, without the template's own."""
        return (self.tokens.roles == Role.PROMPT) | (self.tokens.roles == Role.CONTEXT)

    def without(self, lost: np.ndarray, part: CutPart) -> Self:
        """Return a copy without the tokens of the boolean mask `lost`, which belong to `part`."""
        kept_before = np.concatenate([[0], np.cumsum(~lost)])
        places, counts = np.unique(kept_before[:-1][lost], return_counts=True)
        cuts = [cut._replace(place=int(kept_before[cut.place])) for cut in self.cuts]
        cuts += [Cut(place, part, size) for place, size in zip(places.tolist(), counts.tolist(), strict=True)]
        return type(self)(self.tokens[~lost], tuple(sorted(cuts)))

    def noting(self, *cuts: Cut) -> Self:
        """Return a copy that also lists cuts which were made in the text, before it was tokenised."""
        inside = (cut._replace(place=min(cut.place, len(self))) for cut in cuts)
        return type(self)(self.tokens, tuple(sorted([*self.cuts, *inside])))
