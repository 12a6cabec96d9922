"""Cut a source into shards, which are tokenised one by one, and read a shard's rows."""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from dstrain.data.cache.arrays import json_with_checksum, read_json
from dstrain.data.formats.record import Block, Record
from dstrain.data.parts import Part
from dstrain.data.reading import Reader
from dstrain.storage.atomic import write_text

SMALLEST_SHARD = 1 << 18
LARGEST_SHARD = 1 << 25
SHARDS_WANTED = 100
"""The number of shards that a source gets, as far as those two sizes allow. A kill loses one a worker."""


class Shard(NamedTuple):
    """The blocks `first` to `stop` of the source's file number `part`. A `stop` of None is the file's end."""

    part: int
    first: int
    stop: int | None
    size: int
    """About how many characters it has."""

    @property
    def name(self) -> str:
        return f"{self.part}-{self.first}-{self.stop or 'end'}"


def stored_size(part: Part) -> int:
    """Return the bytes that a part takes on disk."""
    return sum(path.stat().st_size for path in part.files)


def cut_part(reader: Reader, number: int, source_size: int, folder: Path) -> list[Shard]:
    """Return the shards of one of a source's files. That takes a quick pass, whose result `folder` keeps."""
    part = reader.parts[number]
    if (size := stored_size(part)) < SMALLEST_SHARD:
        return [Shard(number, 0, None, size)]
    if (saved := read_json(plan := folder / f"{number}.json")) is not None:
        return [Shard(*shard) for shard in saved]
    wanted = min(max(source_size // SHARDS_WANTED, SMALLEST_SHARD), LARGEST_SHARD)
    shards, first, size = [], 0, 0
    for place, block in enumerate(part.blocks(reader.interpreter)):
        if size >= wanted:
            shards.append(Shard(number, first, place, size))
            first, size = place, 0
        size += block.size
    shards.append(Shard(number, first, None, size))
    write_text(plan, json_with_checksum(shards))
    return shards


class ShardReader:
    """Reads shards' rows. It keeps its place in a file, so that a later shard needs no second pass."""

    def __init__(self) -> None:
        self._part: Part | None = None
        self._blocks: Iterator[Block] = iter(())
        self._place = 0

    def records(self, reader: Reader, shard: Shard) -> Iterator[Record]:
        part, previous, self._part = reader.parts[shard.part], self._part, None
        if part is not previous or shard.first < self._place:
            self._blocks, self._place = part.blocks(reader.interpreter), 0
        for block in islice(self._blocks, shard.first - self._place, shard.stop and shard.stop - self._place):
            yield from block.records()
        if shard.stop:
            self._part, self._place = part, shard.stop
