"""Tune a rank's host memory allocator, and measure the rank's peak memory.

On a CPU, the page faults of newly allocated tensors can otherwise take a quarter of a step.
"""

import ctypes
import os
import platform
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4
_DEFAULTS = {_M_TRIM_THRESHOLD: 128 * 1024, _M_MMAP_MAX: 65536}


def use_huge_pages() -> None:
    """Have PyTorch put large CPU tensors on transparent huge pages. Call before its first allocation."""
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")


@contextmanager
def keeping_freed_memory(device_type: str) -> Iterator[None]:
    """Have glibc reuse one step's memory for the next, as PyTorch's allocator does on a GPU.

    Enter once the long-lived tensors exist, so that they do not split the heap.
    """
    if device_type != "cpu" or platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_MAX, 0)
    libc.mallopt(_M_TRIM_THRESHOLD, -1)
    try:
        yield
    finally:
        for setting, value in _DEFAULTS.items():
            libc.mallopt(setting, value)
        libc.malloc_trim(0)


def return_freed_memory() -> None:
    """From now on, have glibc give each freed tensor back to the system, and not only the very large."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 1 << 20)


def peak_bytes(device: "torch.device") -> int:
    """Return this process's peak resident memory or, for a GPU, the device's peak memory in use.

    The GPU figure is PyTorch's peak reservation plus all that is now used outside PyTorch's allocator.
    """
    import torch

    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
        outside_pytorch = total - free - torch.cuda.memory_reserved(device)
        return torch.cuda.max_memory_reserved(device) + outside_pytorch
    # Unlike getrusage's, this high-water mark is not inherited from the parent process.
    mark = re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())
    return int(mark[1]) * 1024 if mark else 0
