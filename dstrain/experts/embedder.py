"""The sentence-transformers model that turns keys and queries into vectors."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property, partial
from typing import Any

import numpy as np

from dstrain.config.experts import EMBEDDER
from dstrain.config.schema import anchor
from dstrain.errors import UserError, first_line
from dstrain.experts.library import BaseRecord, EmbedderRecord, Library, Manifest
from dstrain.extras import require

_SIGNED_TEXT = "Answer Choices: None, Instance: Which model is this?"
_SIGNATURE_LENGTH = 16
_SIGNATURE_TOLERANCE = 0.01
"""The relative distance within which two signatures are equal, since devices round differently."""


class Embedder:
    """A sentence-transformers model that embeds retrieval keys and queries."""

    def __init__(self, name: str, device: str = "cpu") -> None:
        require("retrieval", "Retrieval")
        self.name = anchor(name)
        self._model = _load(self.name, device)

    @classmethod
    def of(cls, library: Library, name: str | None = None, device: str = "cpu") -> "Embedder":
        """Load the embedder `name` for a library: by default its own, or for a new library `EMBEDDER`.

        Raises `UserError` unless the embedder gives the same vectors as the one that made the library's keys.
        """
        if not library.exists():
            return cls(name or EMBEDDER, device)
        embedder = cls(name or library.manifest.embedder.name, device)
        embedder.check(library)
        return embedder

    def __call__(self, texts: Sequence[str]) -> np.ndarray:
        """Return the texts' embeddings in fp32, with the shape [texts, width]."""
        return self._model.encode(list(texts), show_progress_bar=False).astype(np.float32)

    @cached_property
    def record(self) -> EmbedderRecord:
        """The name and signature by which a library's manifest identifies this embedder."""
        return EmbedderRecord(name=self.name, signature=self([_SIGNED_TEXT])[0, :_SIGNATURE_LENGTH].tolist())

    def check(self, library: Library) -> None:
        """Raise `UserError` unless this embedder's signature matches the one in the library's manifest."""
        theirs = library.manifest.embedder
        ours, expected = np.array(self.record.signature), np.array(theirs.signature)
        allowed = _SIGNATURE_TOLERANCE * np.linalg.norm(expected)
        if ours.shape != expected.shape or np.linalg.norm(ours - expected) > allowed:
            raise UserError(
                f"The embedder {self.name} gives other vectors than {theirs.name} did for the keys of "
                f"{library.path}. Use that embedder as it was, or another library."
            )

    def join(self, library: Library, base: BaseRecord, owner: str) -> None:
        """Create the library with this embedder and `base`, or check that the existing one has both.

        `owner` is the model that `base` belongs to, for the error message.
        """
        library.create(Manifest(base=base, embedder=self.record))
        library.check_base(base.fingerprint, owner)
        self.check(library)


def _load(name: str, device: str) -> Any:
    import transformers
    from sentence_transformers import SentenceTransformer

    transformers.logging.disable_progress_bar()
    load = partial(SentenceTransformer, name, device=device, trust_remote_code=False)
    with suppress(Exception):  # the cache comes first: compute nodes may have no network
        return load(local_files_only=True)
    try:
        return load()
    except Exception as error:  # a wrong name, a lost network and a damaged file have no common base
        raise UserError(f"Cannot load the embedder {name}: {first_line(error)}") from None
