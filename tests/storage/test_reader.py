import os
from pathlib import Path
from unittest import mock

import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file

from dstrain.models.hf.weight_files import WeightFiles
from dstrain.storage import reader

TENSORS = {
    "matrix": torch.arange(35.0).view(5, 7),
    "half": torch.arange(9.0).bfloat16(),
    "number": torch.tensor(3),
    "empty": torch.empty(0, 4),
    "flags": torch.arange(5) > 1,
}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    save_file(TENSORS, path := tmp_path_factory.mktemp("tensors") / "model.safetensors", {"format": "pt"})
    return path


@given(name=st.sampled_from(list(TENSORS)), start=st.integers(0, 40), count=st.integers(0, 40))
def test_a_slice_is_that_of_the_tensor(path, name, start, count):
    part = reader.SafetensorsFile(path).read(name, start, start + count)
    torch.testing.assert_close(part, TENSORS[name].flatten()[start : start + count], rtol=0, atol=0)


def test_reads_open_nothing_map_nothing_and_leave_nothing_open(path):
    files = WeightFiles([path])
    with mock.patch.object(Path, "open") as opened, mock.patch.object(reader, "safe_open") as mapped:
        parts = [files.read("matrix", start, start + 7) for start in range(0, 35, 7)]
    assert torch.equal(torch.stack(parts), TENSORS["matrix"])
    assert not (opened.called or mapped.called)
    assert str(path) not in Path("/proc/self/maps").read_text()
    del files
    assert str(path) not in [file.path for file in psutil.Process().open_files()]


def test_more_files_than_may_stay_open_are_still_read(path):
    before = psutil.Process().num_fds()
    files = [reader.SafetensorsFile(path) for _ in range(1500)]
    assert psutil.Process().num_fds() - before <= 256
    assert all(file.read("number", 0, 1) == 3 for file in files)


def test_a_file_that_shrinks_is_named(path, tmp_path):
    (copy := tmp_path / "copy.safetensors").write_bytes(path.read_bytes())
    file = reader.SafetensorsFile(copy)
    os.truncate(copy, 100)
    with pytest.raises(OSError, match=r"copy\.safetensors was cut short"):
        file.read("matrix", 0, 35)
