"""The checks of `dstrain doctor`. Every rank makes each, and all learn the result."""

import os
import platform
import shutil
import socket
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import psutil
import torch
import torch.distributed as dist

from dstrain.distributed.console import redirected_output
from dstrain.distributed.ranks import Ranks
from dstrain.engine.internals import import_deepspeed
from dstrain.errors import UserError
from dstrain.kernels.self_check import SelfCheck, explain
from dstrain.preflight.diagnosis import Finding
from dstrain.profiling.hardware import installed_version
from dstrain.storage import atomic

_PACKAGES = ("dstrain", "torch", "deepspeed", "transformers", "triton", "mpi4py")
_TIMEOUT_MINUTES = 5
_ROUNDS = 5
_GIB = 2**30


def run_checks(ranks: Ranks, output: str) -> list[Finding]:
    """Check the versions, devices, DeepSpeed, all-reduce, the folder `output` and the kernels.

    Every rank must call this, and all get the same findings. If any rank lacks its device, nothing else is
    checked.
    """
    with ranks.watchdog.expecting_progress(_TIMEOUT_MINUTES):
        if problems := _listed(_grouped(ranks.post_to_all(_device_problem(ranks)))):
            return [Finding("devices", False, problems), Finding("the rest", None, "it needs the devices")]
        ranks.connect(_TIMEOUT_MINUTES)
        return [
            _versions(ranks),
            *_devices(ranks),
            _deepspeed(ranks),
            _all_reduce(ranks),
            _folder(ranks, Path(output)),
            *_kernels(ranks),
        ]


def _device_problem(ranks: Ranks) -> str:
    try:
        _ = ranks.device
    except UserError as error:
        return f"on {socket.gethostname()}: {error}"
    return ""


def _versions(ranks: Ranks) -> Finding:
    versions = [f"Python {platform.python_version()}"]
    versions += [f"{name} {installed_version(name) or 'absent'}" for name in _PACKAGES]
    if ranks.device.type == "cuda":
        versions += [f"CUDA {torch.version.cuda}", f"NCCL {'.'.join(map(str, torch.cuda.nccl.version()))}"]
    groups = _grouped(ranks.gather(", ".join(versions)))
    if len(groups) == 1:
        return Finding("versions", True, next(iter(groups)))
    return Finding("versions", False, f"The ranks differ. {_listed(groups)}")


def _devices(ranks: Ranks) -> Iterator[Finding]:
    host, memory = socket.gethostname(), psutil.virtual_memory().total / _GIB
    if ranks.device.type == "cuda":
        gpu = torch.cuda.get_device_properties(ranks.device)
        device = f"{gpu.name} ({gpu.total_memory / _GIB:.0f} GiB, {'' if gpu.major >= 8 else 'no '}bf16)"
    else:
        device = "CPU"
    places = ranks.gather(
        f"{device} on {host}, {torch.get_num_threads()} threads a rank, {memory:.0f} GiB RAM"
    )
    for place, members in _grouped(places).items():
        yield Finding("devices", True, f"{_named(members)}: {place}")


def _deepspeed(ranks: Ranks) -> Finding:
    with redirected_output(Path(os.devnull)):
        problems = _problems(import_deepspeed, ranks)
    return Finding("deepspeed", not problems, f"It does not load. {problems}" if problems else "it loads")


def _all_reduce(ranks: Ranks) -> Finding:
    on_gpu, backend = ranks.device.type == "cuda", dist.get_backend()
    values = torch.full((2**26 if on_gpu else 2**22,), ranks.rank + 1.0, device=ranks.device)
    dist.all_reduce(values)  # also opens the connections, which must not be timed
    [wrong] = ranks.sum([(values != ranks.size * (ranks.size + 1) / 2).sum()])
    if wrong:
        return Finding("all-reduce", False, f"{backend} gave {wrong:.0f} wrong sums.")
    if ranks.size == 1:
        return Finding("all-reduce", True, f"{backend} works; one rank has no bandwidth to measure")
    values.zero_()
    started = time.perf_counter()
    for _ in range(_ROUNDS):
        dist.all_reduce(values)
    values[0].item()  # waits for the device
    seconds = max(ranks.gather(time.perf_counter() - started)) / _ROUNDS
    # What a ring sends over each link, as nccl-tests reports it.
    bandwidth = 2 * (ranks.size - 1) / ranks.size * values.nbytes / seconds
    detail = (
        f"{backend}, {ranks.size} ranks, {values.nbytes >> 20} MiB: {bandwidth / 1e9:.3g} GB/s bus bandwidth"
    )
    return Finding("all-reduce", True, detail)


def _folder(ranks: Ranks, output: Path) -> Finding:
    """Check that the ranks share `output`: each writes a file there, and looks for the next rank's."""
    folder = ranks.from_main(lambda: next(path for path in (output, *output.parents) if path.exists()))
    mine, theirs = (
        folder / f".dstrain-doctor-{ranks.launch_id}-{rank % ranks.size}"
        for rank in (ranks.rank, ranks.rank + 1)
    )
    problem = ""
    try:
        mine.touch()
    except OSError as error:
        problem = f"cannot write to {folder} ({error.strerror})."
    problems = ranks.gather(problem)
    if not any(problems):
        unseen = f"cannot see what another rank wrote to {folder}. Use a file system that all nodes share."
        problems = ranks.gather("" if atomic.wait_for_path(theirs) else unseen)
    if not problem:
        mine.unlink()
    if any(problems):
        return Finding("folder", False, _listed(_grouped(problems)))
    free = shutil.disk_usage(folder).free / _GIB
    return Finding(
        "folder", True, f"every rank sees and can write to {folder}, which has {free:.0f} GiB free"
    )


def _kernels(ranks: Ranks) -> Iterator[Finding]:
    on_gpu = ranks.device.type == "cuda"
    if not any(ranks.gather(on_gpu)):
        yield Finding("kernels", None, "they run only on a GPU; on a CPU their eager forms do the work")
        return
    for name, check in _self_checks().items():
        ranks.watchdog.progress()
        yield check_kernel(name, check, ranks)


def _self_checks() -> dict[str, SelfCheck]:
    from dstrain.kernels import cross_entropy, cross_entropy_hessian, masking, neumann, range_attention
    from dstrain.models.attention import flash, mixing, packed  # slow, so only where it is needed

    return {
        "masking": masking.self_check,
        "cross-entropy": cross_entropy.self_check,
        "fp32 accumulation": cross_entropy.accumulation_self_check,
        "cross-entropy Hessian": cross_entropy_hessian.self_check,
        "Neumann": neumann.self_check,
        "variable-length attention": packed.self_check,
        "attention dropout": flash.dropout_self_check,
        "variable-length mix attention": mixing.self_check,
        "sparse attention": range_attention.self_check,
    }


def check_kernel(name: str, check: SelfCheck, ranks: Ranks) -> Finding:
    """Run a kernel's self-check on every rank, and report whether the kernel matches its eager form."""
    if problems := _problems(check, ranks):
        return Finding("kernels", False, f"{name} fails, so training uses its slower eager form. {problems}")
    return Finding("kernels", True, f"{name} matches its eager form")


def _problems(attempt: Callable[[torch.device], object], ranks: Ranks) -> str:
    """Call `attempt` on every rank, and describe what it raised on which. Returns "" if nothing."""
    problem = ""
    try:
        attempt(ranks.device)
    except Exception as error:  # a missing library, an old card or a wrong result
        problem = explain(error)
    return _listed(_grouped(ranks.gather(problem)))


def _grouped(texts: Sequence[str]) -> dict[str, list[int]]:
    """Map each non-empty text to the ranks that gave it."""
    return {
        text: [rank for rank, own in enumerate(texts) if own == text] for text in dict.fromkeys(texts) if text
    }


def _listed(groups: dict[str, list[int]]) -> str:
    return " ".join(f"{_named(members).capitalize()}: {text}" for text, members in groups.items())


def _named(members: list[int]) -> str:
    if len(members) == 1:
        return f"rank {members[0]}"
    is_range = members[-1] - members[0] == len(members) - 1
    return f"ranks {members[0]}-{members[-1]}" if is_range else f"ranks {', '.join(map(str, members))}"
