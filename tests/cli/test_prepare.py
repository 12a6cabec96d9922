import shutil

import pytest
from typer.testing import CliRunner

from dstrain.api.prepare import prepare
from dstrain.cli import app
from dstrain.config.loading import dump_config
from dstrain.data import corpus
from dstrain.data.cache import store
from dstrain.data.portion import Portion
from dstrain.distributed.launch import run_job
from dstrain.distributed.worker import Job
from dstrain.errors import UserError
from dstrain.preflight.preparation import prepare_on_rank
from dstrain.training.spec import build_run_spec
from tests import tiny
from tests.data.samples import spelt, zero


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


def test_prepare_makes_every_pass_and_mends_every_source(make_config, pairs, tmp_path, monkeypatch):
    monkeypatch.setattr(store, "VERIFIED_BYTES", 0)
    monkeypatch.setattr(corpus, "MOST_IN_MEMORY", 0)
    sources = f"data.train=[{pairs}/train.jsonl, {pairs}/valid.jsonl]"
    settings = ["data.valid_fraction=0.2", "model.trim_vocab=true", "data.order=computed"]
    config = make_config(tmp_path / "run", sources, f"data.cache_dir={tmp_path}/cache", *settings)
    expected = spelt(prepare(config).spec.train)
    for name in ("ids.bin", "index.bin"):
        shutil.rmtree(tmp_path / "cache/indexes")
        for path in tmp_path.glob(f"cache/tokens/*/{name}"):
            zero(path, 8, 64)
        prepare(config)
        with monkeypatch.context() as patch:
            patch.setattr(store, "_build", None)
            patch.setattr(Portion, "blocks", None)
            patch.setattr(corpus, "reduce", None)
            spec = build_run_spec(config)
            assert spec.record("fp32", None, needs_base=False).valid_data
            assert set(spec.used_ids()) > set(spec.step_source(1)[0].ids)
            assert spelt(spec.train) == expected


def test_ranks_prepare_the_tokens_of_one_process(make_config, tmp_path):
    rows = tiny.write_rows(tmp_path / "rows.jsonl", [r | {"id": "x" * 2000} for r in tiny.make_rows(500)])
    alone, shared = (
        prepare(
            make_config(tmp_path, f"data.train={rows}", f"data.cache_dir={tmp_path}/{ranks}"), ranks=ranks
        )
        for ranks in (None, 2)
    )
    assert (len(shared.spec.train), shared.spec.train.fingerprint) == (500, alone.spec.train.fingerprint)


def prepare_as_if_large(ranks, config):
    store.VERIFIED_BYTES = 0
    prepare_on_rank(ranks, config)


def test_ranks_mend_damage_that_a_start_does_not_read(make_config, tmp_path):
    config = make_config(tmp_path / "run", f"data.cache_dir={tmp_path}/cache")
    prepare(config)
    [ids] = tmp_path.glob("cache/tokens/*/ids.bin")
    sound = ids.read_bytes()
    zero(ids, 8, 64)
    assert ids.read_bytes() != sound
    run_job(Job(f"{__name__}:prepare_as_if_large", {"config": config.model_dump(mode="json")}), 2)
    assert ids.read_bytes() == sound
