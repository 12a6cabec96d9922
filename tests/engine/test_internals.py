"""DeepSpeed's private names are in one file, and a DeepSpeed that lacks one is refused."""

import ast
from pathlib import Path

import pytest
import torch

import dstrain
from dstrain.engine import internals
from dstrain.errors import DstrainError

LISTED = {name for names in internals.PRIVATE_NAMES.values() for name in names.split()}


def attributes(file, owners=None):
    """The attributes that a file uses, of any object or only of those with these names."""
    nodes = [node for node in ast.walk(ast.parse(file.read_text())) if isinstance(node, ast.Attribute)]
    chosen = [node for node in nodes if owners is None or ast.unparse(node.value).endswith(owners)]
    return {node.attr.removeprefix("_DeepSpeedZeroOptimizer_Stage3") for node in chosen}


def test_no_other_file_uses_them():
    files = set(Path(dstrain.__file__).parent.rglob("*.py")) - {Path(internals.__file__)}
    private = LISTED - {"partition"} | {"ds_numel"}  # str has a partition too
    assert {(file.name, name) for file in files for name in attributes(file) & private} == set()
    assert set().union(*(attributes(file, ("_zero",)) for file in files)) == {"optimizer"}


def test_all_that_the_file_uses_is_checked():
    used = attributes(
        Path(internals.__file__), ("zero", "parameter_offload", "partitioner", "ops", "statuses")
    )
    assert used - LISTED == {"optimizer"}


@pytest.mark.parametrize("module", ["deepspeed.runtime.zero.stage3", "deepspeed.runtime.zero.stage4"])
def test_a_missing_name_is_reported_with_the_version(monkeypatch, module):
    monkeypatch.setenv("DS_ACCELERATOR", "cpu")
    monkeypatch.setenv("LOCAL_SIZE", "1")
    version = internals.import_deepspeed(torch.device("cpu")).__version__
    monkeypatch.setitem(internals.PRIVATE_NAMES, module, "_get_norm_group")
    with pytest.raises(DstrainError, match=f"DeepSpeed {version} has no _get_norm_group in {module}"):
        internals.import_deepspeed(torch.device("cpu"))
