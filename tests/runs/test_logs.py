"""A run's logs are read from their end, and a damaged line costs only itself."""

import json
import shutil
import tracemalloc

import pytest

import dstrain
from dstrain.runs import jsonl
from dstrain.runs.folder import RunFolder
from dstrain.runs.jsonl import JsonlWriter, last_record, read_jsonl, truncate_after
from dstrain.studies.pages.history import read_history
from tests.release.test_release import RELEASE

STEPS = 20_000
DAMAGED = [b"\0" * 300, b'{"step": 3, "lo', b"\xff\xfe", b"", b"[3]", b'{"loss": 1}', b'{"step": "3"}']


def line(step):
    return json.dumps({"step": step, "loss": float(step), "tokens": 10, "tokens_per_s": 5.0}).encode() + b"\n"


def steps(path):
    return [record["step"] for record in read_jsonl(path)]


@pytest.fixture
def long_run(tmp_path):
    run = RunFolder(shutil.copytree(RELEASE / "runs/diffusion", tmp_path / "run"))
    run.metrics.write_bytes(b"".join(map(line, range(1, STEPS + 1))) + b'{"step": 20001, "lo')
    return run


def peak_bytes(work):
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_status_and_a_resume_read_only_the_end_of_a_long_log(long_run, monkeypatch):
    assert dstrain.status(long_run.path).last_metrics == json.loads(line(STEPS))
    assert peak_bytes(lambda: dstrain.status(long_run.path)) < long_run.metrics.stat().st_size / 3
    parsed, parse = [], jsonl._parse
    monkeypatch.setattr(jsonl, "_parse", lambda text: parsed.append(text) or parse(text))
    dstrain.status(long_run.path)
    long_run.rewind(STEPS - 5)
    assert len(parsed) < 20
    assert steps(long_run.metrics) == list(range(1, STEPS - 4))


def test_a_report_holds_only_the_points_that_it_draws(long_run):
    history = read_history("run", long_run)
    assert (history.steps, history.tokens, history.seconds) == (STEPS, 10 * STEPS, 2 * STEPS)
    assert history.curve("loss") == [(first + 19.5, first + 19.5) for first in range(1, STEPS, 40)]
    assert history.last("loss") == STEPS
    assert peak_bytes(lambda: read_history("run", long_run)) < long_run.metrics.stat().st_size / 2


@pytest.mark.parametrize("damaged", DAMAGED)
@pytest.mark.parametrize("place", [1, 3, 4, 5, 6])
def test_a_damaged_line_costs_only_itself(tmp_path, monkeypatch, damaged, place):
    monkeypatch.setattr(jsonl, "_BLOCK_BYTES", 37)
    log = tmp_path / "metrics.jsonl"
    log.write_bytes(b"".join(damaged + b"\n" if step == place else line(step) for step in range(1, 7)))
    assert last_record(log)["step"] == (5 if place == 6 else 6)
    truncate_after(log, 4)
    writer = JsonlWriter(log)
    for step in (5, 6):
        writer.append({"step": step})
    assert steps(log) == [step for step in range(1, 7) if step != place or step > 4]


def test_a_line_whose_step_is_damaged_leads_to_no_duplicates(tmp_path):
    (tmp_path / "log").write_bytes(b"".join(map(line, [1, 2, 3, 4, 5, 2, 7])))
    truncate_after(tmp_path / "log", 4)
    assert steps(tmp_path / "log") == [1, 2, 3, 4]


def test_a_log_that_is_emptied_during_a_run_goes_on_with_whole_lines(tmp_path):
    writer = JsonlWriter(tmp_path / "log")
    writer.append({"step": 1})
    (tmp_path / "log").unlink()
    writer.append({"step": 2})
    assert (tmp_path / "log").read_text() == '{"step": 2}\n'


@pytest.mark.parametrize("is_disk_full", [False, True])
def test_scores_join_their_steps_line(tmp_path, is_disk_full):
    log = tmp_path / ("absent" if is_disk_full else "") / "log"
    writer = JsonlWriter(log)
    writer.append({"step": 1, "loss": 0.1})
    writer.amend({"step": 1, "valid_loss": 0.2})
    log.parent.mkdir(exist_ok=True)
    writer.amend({"step": 2, "valid_loss": 0.3})
    assert read_jsonl(log) == [{"step": 1, "loss": 0.1, "valid_loss": 0.2}, {"step": 2, "valid_loss": 0.3}]
