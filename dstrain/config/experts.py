"""The `experts` section of a config, and the defaults that the `experts` commands share."""

from pydantic import Field, PositiveInt

from dstrain.config.base import Names, Settings

LIBRARY_MARKER = "library.json"
"""The manifest file, whose presence makes a folder a library of experts."""
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
KEYS = 100
"""The default number of retrieval keys stored for each expert."""
QUERIES = 32
"""The default number of rows that vote for an expert in retrieval."""
TRIALS = 40
"""The default number of sets of merge weights that a search may try."""
DENSITIES = {"linear": None, "ties": 0.2, "dare": 0.5}
"""The algorithms of a merge, and the share of each task vector that they keep by default."""


class ExpertsConfig(Settings):
    """The settings that divide the data among experts, and that make their retrieval keys."""

    group_by: str | None = Field(None, min_length=1)
    """The column whose values each get an expert. By default, the rows' task."""
    only: Names = ()
    """Train just these experts."""
    max_examples: PositiveInt | None = 50_000
    """An expert trains on a random sample of at most this many examples."""
    embedder: str | None = None
    """The sentence-transformers model for retrieval. By default the library's own, or all-MiniLM-L6-v2."""
    keys: PositiveInt = KEYS
    """How many of each expert's examples are embedded and stored as its retrieval keys."""
