"""The tutorial's own files and commands, in the page's order, with a tiny model in place of the Hub's."""

import json
import os
import re
import shlex
import sys
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers
from typer.testing import CliRunner

from dstrain.cli import app
from tests.cluster.fixtures import network, slurm  # noqa: F401
from tests.cluster.processes import errors, losses

ROOT = Path(__file__).parents[2]
HUB_MODEL = "HuggingFaceTB/SmolLM2-135M"
ON_THE_TEST_CLUSTER = {"partition: gpu": "partition: main", "gpus_per_node: 2": "gpus_per_node: 0"}
PROGRAMS = {"dstrain": f'exec "{sys.executable}" -m dstrain "$@"', "module": 'echo "module $*"'}
_LAUNCHERS_PREFIXES = ("SBATCH_", "SRUN_", "PMI_", "OMPI_", "MASTER_", "DSTRAIN_SITE")

LAPTOP, CLUSTER = re.split(r"(?m)^## \d+\. Describe your cluster$", (ROOT / "docs/tutorial.md").read_text())


def blocks(text):
    """Each fenced block's file name, language and text. A file's name ends the paragraph before it."""
    return re.findall(r"(?ms)(?:`([^`\n]+)`:\n\n)?^```(\w+)\n(.*?)^```", text)


def follow(text, replacements, execute):
    """Save the files and run the commands. Yields each command with its output, before the next one runs."""
    for old, new in replacements.items():
        assert old in text
        text = text.replace(old, new)
    for name, language, body in blocks(text):
        if language == "csv":  # as Excel's "CSV UTF-8"
            Path(name).write_text(body, encoding="utf-8-sig", newline="\r\n")
        elif language == "yaml":
            Path(name).write_text(body)
        elif language == "sh":
            for command in body.replace("\\\n", "").splitlines():
                yield command, execute(command)
        else:
            assert language == "python"


def in_this_process(command):
    """A shell would spend ten seconds on imports for each command."""
    program, *words = shlex.split(command)
    assert program == "dstrain"
    result = CliRunner().invoke(app, words, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def output_of(steps, beginning):
    command, output = next(steps)
    assert command.startswith(beginning)
    return output


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """An empty working folder, and a shell with `dstrain` and `module`, without the user's site file."""
    home = tmp_path_factory.mktemp("home")
    for name, line in PROGRAMS.items():
        (home / name).write_text(f"#!/bin/sh\n{line}\n")
        (home / name).chmod(0o755)
    kept = {name: value for name, value in os.environ.items() if not name.startswith(_LAUNCHERS_PREFIXES)}
    kept |= {"PATH": f"{home}:{kept['PATH']}", "PYTHONPATH": str(ROOT), "XDG_CONFIG_HOME": str(home)}
    with (
        mock.patch.dict(os.environ, kept, HF_HUB_OFFLINE="1", OMP_NUM_THREADS="1", clear=True),
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.chdir(tmp_path_factory.mktemp("tutorial"))
        yield


@pytest.fixture(scope="module")
def laptop(folder, lm):
    """The commands before the cluster, with their outputs."""
    model = lm("mistral")  # the tiny Llama has a tied head, and so only repeats the prompt's last newline
    return list(follow(LAPTOP, {HUB_MODEL: str(model)}, in_this_process))


def test_the_steps_on_a_laptop(laptop):
    steps = iter(laptop)

    preview = output_of(steps, "dstrain preview")
    assert "replies.csv (8 examples)" in preview
    assert "Customer wrote -> Our reply (not used: Ticket)" in preview
    assert "I forgot my password.\\n[[1:Choose Reset password on the sign-in page.</s>]]" in preview

    output_of(steps, "dstrain train")
    status = output_of(steps, "dstrain status")
    assert "Stopped at step 4 of 12" in status and "step-00000004" in status

    assert output_of(steps, "dstrain train").strip() == str(Path("runs/helpdesk/model").absolute())
    starts = Path("runs/helpdesk/starts.jsonl").read_text().splitlines()
    assert [json.loads(line)["step"] for line in starts] == [0, 4]
    assert len(losses("runs/helpdesk")) == 12

    answer = output_of(steps, "dstrain generate").strip()
    chat = transformers.pipeline("text-generation", "runs/helpdesk/model", max_new_tokens=24, do_sample=False)
    [stock] = chat([{"role": "user", "content": "Where is my parcel?"}])
    assert answer and answer == stock["generated_text"][-1]["content"].strip()

    scores = json.loads(output_of(steps, "dstrain evaluate"))
    last_step = json.loads(Path("runs/helpdesk/metrics.jsonl").read_text().splitlines()[-1])
    assert 0 <= scores["rouge_l"] <= 100
    assert scores["loss"] == pytest.approx(last_step["valid_loss"], rel=1e-4)

    assert "The job fits" in output_of(steps, "dstrain plan")
    assert not list(steps)


def test_the_steps_on_a_cluster(slurm, laptop, capsys):  # noqa: F811
    steps = follow(CLUSTER, ON_THE_TEST_CLUSTER, partial(slurm.ask, "bash", "-c"))

    submitted = output_of(steps, "dstrain submit")
    job, log = re.fullmatch(r"Submitted job (\d+)\nLog: (.*)", submitted).groups()
    assert re.search(rf"(?m)^ *{job} +main +cluster ", output_of(steps, "squeue"))

    ending, said = slurm.ending(job), Path(log).read_text()
    assert (ending["JobState"], ending["NodeList"]) == ("COMPLETED", "n[1-2]"), said
    assert (ending["Account"], ending["TimeLimit"]) == ("my-project", "02:00:00")
    assert "module load cuda" in said and "2 x cpu" in said and not errors(said)
    assert losses("runs/cluster") == pytest.approx(losses("runs/helpdesk"), rel=1e-4)

    assert "runs/cluster/model" in output_of(steps, "tail")
    assert "Finished at step 12 of 12" in output_of(steps, "dstrain status")

    output_of(steps, "dstrain export")
    assert not list(steps)

    [code] = [body for _, language, body in blocks(CLUSTER) if language == "python"]
    names = {}
    exec(code, names)
    assert names["chat"].model.dtype == torch.bfloat16
    assert capsys.readouterr().out.strip()
