import os
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dstrain.data.cache import store
from dstrain.data.cache.arrays import PAGE, Damaged, StoredArray, writing_array
from dstrain.data.cache.entry import INDEX
from tests.data.samples import corpora, numbered, spelt, write, zero

FILES = ["ids.bin", "roles.bin", "text.bin", "index.bin"]


def stored(blocks, dtype):
    with writing_array(Path("array.bin"), dtype) as writer:
        for block in blocks:
            writer.append(block)
    return StoredArray(Path("array.bin").absolute(), dtype, writer.count)


@given(st.integers(1, 3000), st.integers(1, 5), st.sampled_from([INDEX, np.dtype("<i8")]), st.data())
def test_a_stored_array_reads_as_one_in_memory(count, blocks, dtype, data):
    items = np.random.default_rng(count).integers(0, 2, count * dtype.itemsize, dtype=np.uint8).view(dtype)
    start, stop = sorted(data.draw(st.integers(0, count)) for _ in range(2))
    numbers = np.array(data.draw(st.lists(st.integers(0, count - 1))), dtype=np.int64)
    array = stored(np.array_split(items, blocks), dtype)
    for which in (slice(start, stop), numbers, -1):
        assert array[which].tobytes() == items[which].tobytes()
    assert np.asarray(array.window(start, stop)).tobytes() == items[start:stop].tobytes()


@given(st.integers(0, 3 * PAGE + 100 + 4 * 8 - 1), st.integers(0, 7))
def test_any_flipped_bit_is_found(place, bit):
    array = stored([np.zeros(3 * PAGE + 100, np.uint8)], np.dtype("u1"))
    content = bytearray(array.path.read_bytes())
    content[place] ^= 1 << bit
    array.path.write_bytes(content)
    with pytest.raises(Damaged, match="fails its checksum"):
        array.verify()


def everything(corpus):
    return spelt(corpus), [corpus.example(index) for index in range(len(corpus))]


@pytest.fixture
def intact():
    return everything(corpora(write("rows.jsonl", numbered(600, task="t")))[0])


def cached(name):
    [path] = Path("cache/tokens").glob(f"*/{name}")
    return path


@pytest.mark.parametrize(
    "damage", [Path.unlink, lambda path: os.truncate(path, 5), lambda p: zero(p, 90, 64)]
)
@pytest.mark.parametrize("name", [*FILES, "manifest.json"])
def test_a_damaged_entry_is_built_again(intact, damage, name, caplog):
    damage(cached(name))
    assert everything(corpora("rows.jsonl")[0]) == intact
    assert "The token cache of rows.jsonl is damaged" in caplog.text


def test_a_manifest_that_still_parses_is_checked(intact):
    cached("manifest.json").write_text(cached("manifest.json").read_text().replace('["t"]', '["u"]'))
    assert everything(corpora("rows.jsonl")[0]) == intact


@pytest.mark.parametrize("name", FILES)
def test_damage_in_a_large_entry_is_named_and_then_built_again(intact, name, monkeypatch):
    monkeypatch.setattr(store, "VERIFIED_BYTES", 0)
    zero(cached(name), PAGE, PAGE // 4)
    with pytest.raises(Damaged, match=f"{name} fails its checksum. The same command makes it again"):
        everything(corpora("rows.jsonl")[0])
    assert everything(corpora("rows.jsonl")[0]) == intact


def test_damage_during_a_run_is_named(intact):
    corpus, _ = corpora("rows.jsonl")
    zero(cached("ids.bin"), 0, 64)
    with pytest.raises(Damaged, match=r"ids\.bin"):
        corpus[0]
