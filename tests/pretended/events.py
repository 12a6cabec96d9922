"""What has happened on the device, as (kind, name)."""

from collections import Counter
from contextlib import contextmanager

from torch.profiler import record_function

_seen = []


def note(kind, name):
    _seen.append((kind, name))
    if kind == "wait":
        with record_function("cudaStreamSynchronize"):  # as a real profile has it
            pass


@contextmanager
def counted():
    """Yields a counter that is filled at the end of the block, by kind and by `kind name`."""
    start, counts = len(_seen), Counter()
    yield counts
    counts.update(key for kind, name in _seen[start:] for key in (kind, f"{kind} {name}"))
