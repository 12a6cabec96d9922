import json
from dataclasses import replace

import pytest
from typer.testing import CliRunner

from dstrain.api.preview import preview
from dstrain.cli import app
from dstrain.cli.preview_page import print_preview
from dstrain.config.loading import dump_config
from dstrain.preflight.preview import Sample


@pytest.fixture
def config(make_config, tmp_path):
    (path := tmp_path / "run.yaml").write_text(dump_config(make_config(tmp_path / "run")))
    return str(path)


@pytest.fixture
def page(config, capsys, monkeypatch):
    def show(pieces, weights, colour=False, full=False):
        monkeypatch.setenv("TTY_COMPATIBLE", str(int(colour)))
        monkeypatch.setenv("TERM", "xterm")
        monkeypatch.delenv("NO_COLOR", raising=False)
        print_preview(replace(preview(config), samples=[Sample("here", pieces, weights, None)]), full)
        return capsys.readouterr().out

    return show


def test_the_page_and_the_json(config):
    arguments = ["preview", config, "train.batch_size=5", "--examples", "1"]
    text = CliRunner().invoke(app, arguments).stdout
    for part in ("(23 examples)", "train.jsonl, line 1", "noise", "5 steps per epoch", "Packing efficiency"):
        assert part in text
    assert json.loads(CliRunner().invoke(app, [*arguments, "--json"]).stdout)["steps"]["per_epoch"] == 5


def test_weights_show_with_and_without_colour(page):
    pieces, weights = ["<s>", "ask", "yes"], [0, 0.5, 1]
    assert "<s>[[0.5:ask]][[1:yes]]" in page(pieces, weights)
    assert "\x1b[30;103mask\x1b[0m\x1b[30;42myes" in page(pieces, weights, colour=True)


def test_markup_and_escapes_in_the_data_stay_text(page):
    assert r"[red]:smile:[/bold]\x1b[2J\n" in page(["[red]:smile:[/bold]", "\x1b[2J\n"], [0, 0])


def test_a_long_example_is_abridged_unless_asked_for(page):
    assert "... 420 tokens ..." in page(["§"] * 500, [0] * 500)
    assert page(["§"] * 500, [0] * 500, full=True).count("§") == 500
