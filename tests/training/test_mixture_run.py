import json

import pytest

from dstrain.errors import UserError
from tests.launching import train_here


def losses(run):
    return [json.loads(line).get("loss") for line in (run / "metrics.jsonl").read_text().splitlines()]


def test_a_mixture_resumes_as_it_was_and_only_so(make_config, pairs, tmp_path):
    def config(name, weight=2):
        capped = {"path": str(pairs / "train.jsonl"), "max_examples": 9}
        sources = json.dumps([capped, {"path": str(pairs / "valid.jsonl"), "weight": weight}])
        return make_config(tmp_path / name, f"data.train={sources}", "data.valid_fraction=0.2")

    train_here(config("unbroken"))
    train_here(config("resumed"), "train.stop_after=3")
    with pytest.raises(UserError, match="the training data"):
        train_here(config("resumed", weight=5))
    train_here(config("resumed"))
    assert len(losses(tmp_path / "resumed")) >= 4
    assert losses(tmp_path / "resumed") == losses(tmp_path / "unbroken")
