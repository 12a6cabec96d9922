"""The `experts` section."""

from pydantic import Field, PositiveInt

from dstrain.config.base import Names, Settings

LIBRARY_MARKER = "library.json"
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
KEYS = 100
QUERIES = 32
TRIALS = 40


class ExpertsConfig(Settings):
    group_by: str | None = Field(None, min_length=1)
    """The column whose values each get an expert. By default, the rows' task."""
    only: Names = ()
    """Train just these experts."""
    max_examples: PositiveInt | None = 50_000
    """An expert trains on a random sample of at most so many examples."""
    embedder: str | None = None
    """A sentence-transformers model. By default the library's own, and for a new one all-MiniLM-L6-v2."""
    keys: PositiveInt = KEYS
    """The examples of each expert that retrieval compares with."""
