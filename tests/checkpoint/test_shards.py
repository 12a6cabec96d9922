import math

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from dstrain.checkpoint.manifest import Manifest, find_damage, read_manifest
from dstrain.checkpoint.shards import Checkpoint, shard_file, shard_range
from dstrain.errors import UserError
from dstrain.storage.tensors import read_whole


def manifest(**values):
    return Manifest(**{"step": 1, "updates": 1, "ranks": 1, "shapes": {}, "files": {}, "run": {}, **values})


@given(st.lists(st.integers(1, 7), max_size=3), st.integers(1, 9), st.integers(1, 9))
def test_shards_of_any_ranks_read_as_shards_of_any_other(tmp_path_factory, shape, old_ranks, new_ranks):
    folder, size = tmp_path_factory.mktemp("shards"), math.prod(shape)
    whole = torch.arange(1.0, size + 1)
    for rank, shard in enumerate(F.pad(whole, (0, -size % old_ranks)).view(old_ranks, -1)):
        safetensors.torch.save_file({"weight/w": shard.clone()}, folder / shard_file(rank))
    source = Checkpoint(folder, manifest(ranks=old_ranks, shapes={"w": shape})).source()

    shards = [source.read("w", *shard_range(size, rank, new_ranks)) for rank in range(new_ranks)]
    assert torch.equal(torch.cat(shards), whole)
    assert max(map(len, shards)) == math.ceil(size / new_ranks)
    assert torch.equal(read_whole(source, "w"), whole.view(shape))


@given(st.data())
def test_a_flipped_bit_never_gives_another_manifest(tmp_path_factory, data):
    folder = tmp_path_factory.mktemp("manifest")
    original = manifest(step=120, shapes={"w": (3, 4)}, run={"lr": 5e-5})
    original.write(folder)
    assert find_damage(folder) is None
    content = bytearray((folder / "manifest.json").read_bytes())
    content[data.draw(st.integers(0, len(content) - 1))] ^= 1 << data.draw(st.integers(0, 7))
    (folder / "manifest.json").write_bytes(content)
    assert find_damage(folder) or read_manifest(folder) == original


def test_a_newer_format_is_refused_and_not_taken_for_damage(tmp_path):
    manifest(format_version=2).write(tmp_path)
    with pytest.raises(UserError, match="newer dstrain"):
        find_damage(tmp_path)
