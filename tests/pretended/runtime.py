"""`torch.cuda` and NCCL, for two pretended cards."""

import os
import time
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace

import torch
import torch.distributed as dist

from tests.pretended.events import note
from tests.pretended.kernels import watch_kernels
from tests.pretended.tensors import named, place, state, tensors_in, unwatched, watch_tensors

CARD = SimpleNamespace(name="Pretended", major=9, minor=0, total_memory=80 << 30, multi_processor_count=132)
vars(CARD).update(memory_clock_rate=2_619_000, memory_bus_width=5120)  # transformers chooses experts' kernels
_OF_TENSORS = (
    "all_reduce", "broadcast", "all_gather", "all_gather_single", "all_gather_into_tensor",
    "reduce_scatter_single", "reduce_scatter_tensor",
)  # fmt: skip


class Stream:
    def __init__(self, *arguments, **options):
        self.wait_stream = self.wait_event = lambda other: None
        self.is_capturing = lambda: False

    def synchronize(self):
        note("wait", "stream")


class Event:
    """The device is always behind, so code that waits unless it has caught up is seen to wait."""

    def __init__(self, *arguments, **options):
        self.wait = lambda stream=None: None

    def record(self, stream=None):
        self._time = time.perf_counter()

    def elapsed_time(self, end):
        return 1000 * (end._time - self._time)

    def query(self):
        return False

    def synchronize(self):
        note("wait", "event")


def _switch(index):
    previous, state.gpu = state.gpu, state.gpu if index < 0 else index
    return previous


def _constantly(value):
    return lambda *arguments, **options: value


def _collective(name, function, *arguments, **options):
    if strays := {place(tensor) for tensor in tensors_in(arguments, options)} - {named("cuda")}:
        raise RuntimeError(f"NCCL's {name} runs on {named('cuda')}, and got a tensor on {strays.pop()}")
    note("collective", name)
    with unwatched():
        return function(*arguments, **options)


def _of_objects(function, *arguments, **options):
    note("wait", function.__name__)
    with unwatched():
        return function(*arguments, **options)


def install():
    """Before DeepSpeed is imported, and for the rest of the process's life."""
    assert os.environ.get("TRITON_INTERPRET") == "1", "Triton reads this when it is imported"
    values = {
        "is_available": True,
        "is_bf16_supported": True,
        "is_current_stream_capturing": False,
        "device_count": 2,
        "get_device_properties": CARD,
        "get_device_name": CARD.name,
        "get_device_capability": (CARD.major, CARD.minor),
        "mem_get_info": (CARD.total_memory,) * 2,
        "memory_stats": {},
        "stream": nullcontext(),
        **dict.fromkeys(["current_stream", "default_stream"], Stream()),
        **dict.fromkeys(["_lazy_init", "empty_cache", "reset_peak_memory_stats"]),
        **{f"{most}memory_{kind}": 0 for most in ("", "max_") for kind in ("allocated", "reserved")},
    }
    vars(torch.cuda).update({name: _constantly(value) for name, value in values.items()})
    vars(torch.cuda).update(
        Stream=Stream, Event=Event, _exchange_device=_switch, _maybe_exchange_device=_switch
    )
    torch.cuda.current_device = lambda: state.gpu
    torch.cuda.set_device = lambda device: _switch(named(device).index)
    torch.cuda.synchronize = lambda device=None: note("wait", "device")
    for name in ("current_stream", "synchronize"):  # a CUDA build of torch would ask the driver
        setattr(torch.accelerator, name, getattr(torch.cuda, name))
    torch.cuda.nccl.version = _constantly((0, 0, 0))
    torch.cuda.nvtx.range_push = torch.cuda.nvtx.range_pop = torch.Tensor.record_stream = _constantly(None)

    connect = dist.init_process_group
    dist.init_process_group = lambda backend, device_id=None, **options: connect("gloo", **options)
    dist.get_backend = _constantly("nccl")
    for name in filter(vars(dist).__contains__, _OF_TENSORS):
        setattr(dist, name, partial(_collective, name, getattr(dist, name)))
    for name in ("all_gather_object", "broadcast_object_list"):
        setattr(dist, name, partial(_of_objects, getattr(dist, name)))
    watch_kernels()
    watch_tensors()
