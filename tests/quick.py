"""`pytest --quick` skips each test at the point where it would start a rank, so no test needs a mark."""

import subprocess
import sys
from contextlib import contextmanager
from unittest import mock

import pytest

from dstrain.distributed import local
from dstrain.distributed.ranks import Ranks


def skip(*_):
    pytest.skip("starts ranks")


class NoPython(subprocess.Popen):
    """Runs small programs such as a fake squeue, but no Python, launcher or Slurm."""

    def __init__(self, command, *arguments, **options):
        if sys.prefix in str(command) or "unshare" in str(command):
            skip()
        super().__init__(command, *arguments, **options)


@contextmanager
def without_ranks():
    with (
        mock.patch.object(local, "_start", skip),
        mock.patch.object(Ranks, "connect", autospec=True, side_effect=skip),
        mock.patch.object(subprocess, "Popen", NoPython),
    ):
        yield
