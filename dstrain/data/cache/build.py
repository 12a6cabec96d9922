"""Build one source's cache entry: tokenise its shards, each into a small entry, and join them.

The shards wait in the cache's `parts` folder, so they survive a kill, and any process may make any of them.
"""

import math
import shutil
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

from dstrain.data.cache.arrays import Damaged
from dstrain.data.cache.batch import in_batches, tokenise
from dstrain.data.cache.entry import Entry, is_published, open_entry
from dstrain.data.cache.key import HashedFile, entry_key
from dstrain.data.cache.publishing import publish
from dstrain.data.cache.shards import SMALLEST_SHARD, Shard, ShardReader, cut_part
from dstrain.data.cache.sharing import locked
from dstrain.data.cache.writer import writing_entry
from dstrain.data.example import Example
from dstrain.data.fitting import Limits
from dstrain.data.instructions import InstructedLayout
from dstrain.data.reading import Reader
from dstrain.data.tokens import Layout
from dstrain.errors import UserError
from dstrain.storage.atomic import drafting


class EntryBuilder:
    """The steps by which a source gets its entry: `begin`, `cut`, `tokenise` for each shard, and `join`.

    Other processes may take the same steps at the same time. Once one of them has published the entry, the
    steps do nothing.
    """

    def __init__(self, reader: Reader, layout: Layout, limits: Limits, cache: Path) -> None:
        self.reader, self._layout, self._limits = reader, layout, limits
        self._files = [[HashedFile(path, cache) for path in part.files] for part in reader.parts]
        key = entry_key(reader, self._files, layout, limits)
        self.folder, self._drafts = cache / "tokens" / key, cache / "parts" / key
        self.size = sum(file.size for files in self._files for file in files)
        self._languages: tuple[str, ...] = ()
        self.shards: list[Shard] = []

    @property
    def is_published(self) -> bool:
        return is_published(self.folder)

    def begin(self) -> None:
        """Read the first row, which finds most mistakes at once, and sets the direction of translation."""
        next(iter(self.reader))
        self._languages = self.reader.interpreter.languages
        if isinstance(self._layout, InstructedLayout):
            self._layout = self._layout.informed_by(self.reader)
        with self._unless_published():
            self._drafts.mkdir(parents=True, exist_ok=True)

    def cut(self, part: int) -> None:
        """Add the shards of one of the source's files."""
        if self.reader.reads_whole:
            self.shards = [Shard(0, 0, None, self.size)]
            return
        with self._unless_published():
            self.shards += cut_part(self.reader, part, self.size, self._drafts)

    def finished_shards(self) -> list[Shard]:
        """Return the shards that any process has tokenised."""
        names = set()
        with suppress(FileNotFoundError):  # they were joined
            names = {path.name for path in self._drafts.iterdir()}
        return self.shards if self.is_published else [shard for shard in self.shards if shard.name in names]

    def tokenise(self, shard: Shard, shard_reader: ShardReader) -> bool:
        """Tokenise a shard, unless that is done. Returns False if another process is at work on it."""
        with self._unless_published(), self._locked(shard, wait=False) as is_free:
            if is_free and not (is_published(self._drafts / shard.name) or self.is_published):
                self._write(shard, shard_reader, self._languages, self._drafts / shard.name)
        return is_free

    def join(self, wait: bool) -> bool:
        """Publish the entry, tokenising whatever shard is still missing or damaged.

        Without `wait`, returns False if another process is doing that.
        """
        with self._unless_published(), locked(self._drafts / "entry.lock", wait=wait) as is_free:
            if not is_free:
                return False
            if not self.is_published:
                with drafting(self._drafts / "entry") as draft:
                    self._join(draft)
                    publish(draft, self.folder, durable=self.size >= SMALLEST_SHARD)
        shutil.rmtree(self._drafts, ignore_errors=True)
        return True

    def _join(self, draft: Path) -> None:
        interpreter, shard_reader = self.reader.interpreter, ShardReader()
        with writing_entry(draft, [part.name for part in self.reader.parts]) as writer:
            manifest = writer.manifest
            manifest.languages = self._languages
            writer.add_notes(list(interpreter.layouts), interpreter.warnings)
            for shard in sorted(self.shards):
                entry = self._intact(shard, shard_reader, manifest.languages, self._drafts / shard.name)
                if manifest.languages not in ((), entry.manifest.languages):
                    # An earlier shard has the source's first translation pair, which sets the direction.
                    again = self._drafts / f"{shard.name}-again"
                    entry = self._intact(shard, shard_reader, manifest.languages, again)
                manifest.languages = entry.manifest.languages
                writer.add_entry(entry)

    def _intact(self, shard: Shard, shard_reader: ShardReader, languages: tuple[str, ...], at: Path) -> Entry:
        with self._locked(shard, wait=True):
            if (entry := open_entry(at, verify_bytes=math.inf)) is None and not self.is_published:
                self._write(shard, shard_reader, languages, at)
        return Entry(at) if entry is None else entry

    def _write(self, shard: Shard, shard_reader: ShardReader, languages: tuple[str, ...], at: Path) -> None:
        reader = self.reader.resumed(languages)
        rows: Iterable[Example] = reader
        if not reader.reads_whole:
            rows = reader.examples(shard_reader.records(self.reader, shard))
        with drafting(at) as draft:
            with writing_entry(draft, []) as writer:
                for batch in in_batches(rows):
                    skips = bool(reader.source.skip_bad_rows)
                    writer.add_batch(tokenise(batch, self._layout, self._limits, skips))
                for notes in (self.reader.interpreter, reader.interpreter):  # on the files, and on the rows
                    writer.add_notes(list(notes.layouts), notes.warnings)
                writer.manifest.languages = reader.interpreter.languages
                writer.manifest.tally.absorb(reader.tally)
            self._check_unchanged(shard)
            publish(draft, at, durable=False)

    def _check_unchanged(self, shard: Shard) -> None:
        """Keep tokens of other content from being stored under this key."""
        read = self._files if self.reader.reads_whole else [self._files[shard.part]]
        if any(file.has_changed() for files in read for file in files):
            raise UserError(f"{self.reader.source.path} changed while it was read. Start again.")

    def _locked(self, shard: Shard, wait: bool) -> AbstractContextManager[bool]:
        return locked(self._drafts / "shards.lock", shard.part << 32 | shard.first, wait)

    @contextmanager
    def _unless_published(self) -> Iterator[None]:
        """Ignore the errors that follow when another process publishes the entry and deletes the shards."""
        try:
            yield
        except (OSError, Damaged):
            if not self.is_published:
                raise
