"""Run a job on ranks that each have a pretended GPU. They are new processes, since the pretence stays."""

import json
import os
import pkgutil
import subprocess
import sys
from pathlib import Path

from dstrain.distributed.local import run_local_ranks
from dstrain.distributed.worker import Job

_MODULE = "tests.pretended.launch"


def on_pretended_gpus(function, ranks=2, **arguments):
    """`function` is `module:name`. Returns what it gives on rank 0, for the `Ranks` and these arguments."""
    result = subprocess.run(
        [sys.executable, "-m", _MODULE],
        input=json.dumps([function, ranks, arguments]),
        env={**os.environ, "TRITON_INTERPRET": "1"},
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
        timeout=1200,
    )
    assert result.returncode == 0, result.stderr[-6000:]
    return json.loads(result.stdout.splitlines()[-1])


def on_rank(ranks, function, arguments):
    from tests.pretended.runtime import install

    install()
    with ranks.watchdog.expecting_progress(minutes=5):
        return pkgutil.resolve_name(function)(ranks, **arguments)


if __name__ == "__main__":
    function, ranks, arguments = json.load(sys.stdin)
    job = Job(f"{_MODULE}:on_rank", {"function": function, "arguments": arguments})
    print("\n" + json.dumps(run_local_ranks(job, ranks)))
