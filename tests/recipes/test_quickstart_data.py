from pathlib import Path

from dstrain.config.loading import load_config
from tests.recipes import quickstart_data


def test_the_quickstart_data_is_what_its_grammar_gives_and_holds_rows_out(tmp_path):
    quickstart_data.write(tmp_path)
    data = load_config("quickstart").data
    train, valid = (Path(sources[0].path).read_bytes() for sources in (data.train, data.valid))
    assert [train, valid] == [
        (tmp_path / f"quickstart-{name}.jsonl").read_bytes() for name in ("train", "valid")
    ]
    assert not set(train.splitlines()) & set(valid.splitlines())
