import shutil

import pytest
from typer.testing import CliRunner

from dstrain.api.prepare import prepare
from dstrain.cli import app
from dstrain.config.loading import dump_config
from dstrain.data.cache import store
from dstrain.errors import UserError
from dstrain.training.spec import build_run_spec


def test_a_prepared_job_tokenises_nothing(make_config, pairs, tmp_path, monkeypatch):
    monkeypatch.chdir(pairs)
    config = make_config(tmp_path / "run", "data.train=.", "data.valid=.", f"data.cache_dir={tmp_path}/cache")
    (tmp_path / "run.yaml").write_text(dump_config(config))
    result = CliRunner().invoke(app, ["prepare", str(tmp_path / "run.yaml")])
    assert result.stdout.startswith(f"train: 23 examples\nvalid: 5 examples\ncache: {tmp_path}/cache\n")
    monkeypatch.setattr(store, "_build", None)
    assert len(build_run_spec(config.anchored()).train) == 23


def test_a_model_without_weights_is_found_out(make_config, masked_model, tmp_path):
    bare = shutil.copytree(masked_model(), tmp_path / "bare", ignore=shutil.ignore_patterns("*.safetensors"))
    with pytest.raises(UserError, match="has no weights"):
        prepare(make_config(tmp_path / "run", f"model.name={bare}"))
