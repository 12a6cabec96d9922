"""The eight identities hold on two real ZeRO-3 ranks, on two pretended GPUs, and on a real one."""

import pytest

from dstrain.distributed.launch import run_job
from dstrain.distributed.worker import Job
from tests.methods.diffusion import identities
from tests.pretended.launch import on_pretended_gpus

CHECK_ALL = f"{identities.__name__}:check_all"


@pytest.fixture(scope="module", params=["cpu", "pretended GPU", pytest.param("GPU", marks=pytest.mark.gpu)])
def failures(request, tmp_path_factory):
    folder = identities.save_inputs(tmp_path_factory.mktemp("identities"))
    if request.param != "pretended GPU":
        return run_job(Job(CHECK_ALL, {"folder": folder}), 1 if request.param == "GPU" else 2)
    pytest.importorskip("triton")
    return on_pretended_gpus(CHECK_ALL, folder=folder)


@pytest.mark.parametrize("name", [check.__name__ for check in identities.CHECKS])
def test_an_identity_holds(failures, name):
    assert failures[name] is None, failures[name]
