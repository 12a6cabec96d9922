"""Fixtures for the tests that start ranks as users do: by command, by launcher or on Slurm."""

import os
import tempfile
from pathlib import Path
from unittest import mock

import pytest

from dstrain.config.loading import dump_config
from tests.cluster.faulty_methods import METHOD
from tests.cluster.processes import losses
from tests.cluster.real_slurm import PROGRAMS, find, private_network, running_slurm
from tests.launching import train_here

_LAUNCHERS_PREFIXES = ("SLURM_", "SBATCH_", "SRUN_", "PMI_", "OMPI_", "MASTER_", "OMP_NUM_THREADS")
_STEPS = "train.steps=6"


@pytest.fixture(autouse=True)
def outside_any_job(tmp_path, monkeypatch):
    """Each test has its own working folder and environment, without the user's site file, job or GPUs."""
    monkeypatch.chdir(tmp_path)
    kept = {name: value for name, value in os.environ.items() if not name.startswith(_LAUNCHERS_PREFIXES)}
    kept.pop("DSTRAIN_SITE", None)
    kept |= {"PYTHONPATH": str(Path(__file__).parents[2]), "XDG_CONFIG_HOME": str(tmp_path)}
    with mock.patch.dict(os.environ, kept, CUDA_VISIBLE_DEVICES="", clear=True):
        yield


@pytest.fixture
def config(make_config):
    """A config file whose output is `run`, and whose method acts on `faults.plan`."""
    Path("config.yaml").write_text(dump_config(make_config("run", _STEPS, METHOD)))
    return "config.yaml"


@pytest.fixture(scope="session")
def unbroken(make_config, tmp_path_factory):
    """The losses of that config, on one rank that nothing disturbs."""
    output = tmp_path_factory.mktemp("unbroken")
    train_here(make_config(output, _STEPS))
    return losses(output)


@pytest.fixture(scope="session")
def network():
    with private_network() as words:
        yield words


@pytest.fixture(scope="module")
def slurm(network):
    give_up = pytest.fail if os.environ.get("CI") else pytest.skip
    if not all(map(find, (*PROGRAMS, "ip"))):
        give_up("needs Slurm: run .ci/install-slurm, or install slurmctld slurmd slurm-client munge iproute2")
    if not network:
        give_up("needs to be root, with the right to make namespaces, to start its own Slurm")
    with (
        tempfile.TemporaryDirectory(prefix="slurm-") as folder,  # pytest's own are too long for a socket
        running_slurm(Path(folder), network) as cluster,
    ):
        yield cluster
