"""Start local ranks as forks of one process that has made their imports, which take ten seconds a rank.

Only launches from pytest's own process come this way. A test that runs the command starts ranks as users do.
"""

import multiprocessing
import os
from multiprocessing import forkserver
from multiprocessing.connection import Connection
from pathlib import Path
from unittest import mock

from dstrain.distributed import local

_CONTEXT = multiprocessing.get_context("forkserver")
_READ_AT_IMPORT = {
    "DS_ACCELERATOR": "cpu",
    "OMP_NUM_THREADS": "1",  # a pool of threads would not survive the fork
    "PYTHONPATH": os.pathsep.join([str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH", "")]),
    "TORCH_CPP_LOG_LEVEL": "ERROR",
    "TRANSFORMERS_VERBOSITY": "error",
}


def forked_ranks():
    _CONTEXT.set_forkserver_preload(["tests.preloaded"])
    return mock.patch.object(local, "_start", ForkedRank)


class ForkedRank:
    """As much of a `Popen` as `run_local_ranks` uses."""

    def __init__(self, folder, rank, count):
        with mock.patch.dict(os.environ, _READ_AT_IMPORT):
            forkserver.ensure_running()
        standard_input, self._lifeline = os.pipe()
        # A connection takes its descriptor along to the new process, and closes it when it is dropped.
        streams = list(map(Connection, (standard_input, os.dup(1), os.dup(2))))
        arguments = (streams, local.rank_environment(count), folder, rank, count)
        self._process = _CONTEXT.Process(target=rank_main, args=arguments)
        self._process.start()
        self.kill = self._process.kill

    def poll(self):
        return self._process.exitcode

    def send_signal(self, number):
        os.kill(self._process.pid, number)

    def communicate(self):
        self._process.join()
        os.close(self._lifeline)


def rank_main(streams, environment, *place):
    for number, stream in enumerate(streams):
        os.dup2(stream.fileno(), number)
    os.environ.clear()
    os.environ.update(environment)
    local.rank_main(*place)
