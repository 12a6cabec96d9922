"""Every method on a real GPU, on one and on two NCCL ranks, beside the same run in fp32 on a CPU."""

import math
from concurrent.futures import ThreadPoolExecutor

import pytest

from dstrain.runs.jsonl import read_jsonl
from tests.gpu.launch import on_ranks
from tests.pretended.test_cuda_branches import VARIANTS, configure, scratch  # noqa: F401
from tests.reference import logged

pytestmark = pytest.mark.gpu

COMPILED = ["train.compile=true"]
LAUNCHES = {
    "one rank": (1, [], list(VARIANTS)),
    "two ranks": (2, [], list(VARIANTS)),
    "fp32": (1, ["train.precision=fp32"], [name for name in VARIANTS if "," not in name]),
    "compiled": (1, COMPILED, ["diffusion", "diffusion, dropout"]),
    "compiled, causal": (1, COMPILED, ["sft", "blocks, checkpointed"]),
    "compiled, T5": (1, COMPILED, ["t5"]),
    "compiled, two ranks": (2, COMPILED, ["diffusion, checkpointed", "sft, LoRA and a reference"]),
}
TOLERANCES = {"loss": 0.02, "grad_norm": 0.05, "valid_loss": 0.02, "hypergrad_norm": 0.1}


@pytest.fixture(scope="module")
def results(configure, scratch):  # noqa: F811
    launches = LAUNCHES | {"cpu": (1, [], list(VARIANTS))}
    with ThreadPoolExecutor(len(launches)) as pool:
        return {
            launch: pool.submit(
                on_ranks,
                "tests.gpu.jobs:each_run",
                ranks,
                gpus=launch != "cpu",
                runs={
                    name: configure(name, *extra, f"output={scratch / launch / name}").model_dump(mode="json")
                    for name in names
                },
            )
            for launch, (ranks, extra, names) in launches.items()
        }


@pytest.mark.parametrize(
    ("launch", "name"), [(launch, name) for launch, (_, _, names) in LAUNCHES.items() for name in names]
)
def test_a_method_trains_validates_resumes_and_generates(results, scratch, launch, name):  # noqa: F811
    seen, output = results[launch].result()[name], scratch / launch / name
    assert seen["error"] is None, seen["error"]
    assert not [text for text in seen["warnings"] if "self-check" in text or "train.compile" in text]
    starts = [
        (start["step"], start["device"], start["ranks"]) for start in read_jsonl(output / "starts.jsonl")
    ]
    assert starts == [(step, "cuda", LAUNCHES[launch][0]) for step in (0, 1)]
    assert len(seen["texts"]) == 2
    if "dropout" in name:
        assert all(map(math.isfinite, logged(output, "grad_norm")))
        return
    for key, tolerance in TOLERANCES.items():
        within = 1e-3 if launch == "fp32" else tolerance
        expected = [
            value and pytest.approx(value, rel=within) for value in logged(scratch / "cpu" / name, key)
        ]
        assert logged(output, key) == expected, key
