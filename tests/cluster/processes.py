"""Start commands, wait for what they do, and read what they said."""

import os
import signal
import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from dstrain.runs.folder import RunFolder
from dstrain.runs.jsonl import read_jsonl

PATIENCE_SECONDS = 600
"""Only a failing test waits this long, so it can be generous enough for the busiest machine."""


def wait_for(condition):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.1)
    return result


@contextmanager
def started(command, **environment):
    """The command, in a process group of its own that does not outlive the block."""
    process = subprocess.Popen(
        [*map(str, command)],
        env={**os.environ, **environment},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )
    with process:
        try:
            yield process
        finally:
            if process.poll() is None:
                for child in psutil.Process(process.pid).children(recursive=True):
                    with suppress(psutil.Error):
                        child.kill()
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def ended(process):
    stdout, stderr = process.communicate(timeout=PATIENCE_SECONDS)
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)


def run(command, **environment):
    with started(command, **environment) as process:
        return ended(process)


def wait_for_pause(process):
    wait_for(lambda: Path("paused").exists() or process.poll() is not None)
    assert process.poll() is None, ended(process).stderr
    Path("paused").unlink()


def errors(text):
    """dstrain's messages, among those of a launcher."""
    return [line for line in text.splitlines() if line.startswith("Error: ")]


def losses(output):
    return [line["loss"] for line in read_jsonl(RunFolder(Path(output)).metrics)]


def saved_steps(output):
    return RunFolder(Path(output)).checkpoint_steps()
