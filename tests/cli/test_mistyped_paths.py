"""A path that is nearly right is answered with the right one."""

import pytest

from dstrain.config.loading import load_config
from dstrain.data.locate import existing_file
from dstrain.errors import UserError
from dstrain.models.hf.hub import fetch_metadata
from dstrain.runs.folder import open_run


@pytest.mark.parametrize("opener", [load_config, existing_file, fetch_metadata, open_run])
def test_the_closest_neighbour_is_named(opener, tmp_path):
    (tmp_path / "translation").touch()
    with pytest.raises(UserError, match=f"Did you mean '{tmp_path / 'translation'}'"):
        opener(str(tmp_path / "transaltion"))
    with pytest.raises(UserError) as refusal:
        opener(str(tmp_path / "xyz"))
    assert "translation" not in str(refusal.value)


def test_a_library_is_told_from_a_run(tmp_path):
    (tmp_path / "library.json").touch()
    with pytest.raises(UserError, match="is a library of experts"):
        open_run(tmp_path)
