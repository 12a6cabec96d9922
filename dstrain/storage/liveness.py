"""Tell whether the process that writes a temporary file or folder is still alive, on this node or another.

The entry's name holds its writer's tag. On the writer's own node the process table decides. Elsewhere the
writer's heartbeat does, since `flock` can be node-local on cluster file systems.
"""

import hashlib
import os
import socket
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

TAG_PATTERN = r"[0-9a-f]{8}-\d+-\d+"
HEARTBEAT_SECONDS = 5.0
SILENCE_SECONDS = 120.0
"""A writer with no heartbeat for this long counts as dead. NFS may cache a file's time for 60 s."""
UNTAGGED_SILENCE_SECONDS = 900.0
"""The same for an entry without a tag, whose only sign of life is that its content grows."""


def own_tag() -> str:
    """Return this process's tag: its process table, its id, and its start time, as ids are used again."""
    return f"{_process_table()}-{os.getpid()}-{_start_time(psutil.Process())}"


@contextmanager
def heartbeat(path: Path) -> Iterator[None]:
    """Keep the modification time of `path` fresh during the block, from when it exists."""
    ended = threading.Event()

    def beat() -> None:
        while not ended.wait(HEARTBEAT_SECONDS):
            with suppress(OSError):
                os.utime(path)

    thread = threading.Thread(target=beat, name="heartbeat", daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()


def is_abandoned(path: Path, tag: str | None) -> bool:
    """Whether the process with `tag` that wrote `path` is dead. Raises `OSError` if that cannot be told."""
    if tag is None:
        return _seconds_unchanged(path) > UNTAGGED_SILENCE_SECONDS
    table, pid, started = tag.split("-")
    if table != _process_table():
        return _seconds_unchanged(path) > SILENCE_SECONDS
    try:
        process = psutil.Process(int(pid))
        return process.status() == psutil.STATUS_ZOMBIE or abs(_start_time(process) - int(started)) > 1
    except psutil.Error:  # gone, or the id is now another user's
        return True


def _process_table() -> str:
    """Identify the processes that this one can see, which depend on the node, the container and the user."""
    parts = [socket.gethostname(), os.getuid()]
    with suppress(OSError):
        parts += [Path("/proc/sys/kernel/random/boot_id").read_text(), Path("/proc/self/ns/pid").readlink()]
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:8]


def _start_time(process: psutil.Process) -> int:
    """Return the second, since boot, in which `process` began. Setting the clock does not change it."""
    with suppress(OSError):
        ticks = Path(f"/proc/{process.pid}/stat").read_bytes().rpartition(b")")[2].split()[19]
        return int(ticks) // os.sysconf("SC_CLK_TCK")
    return round(process.create_time())


def _seconds_unchanged(path: Path) -> float:
    """Measure the time since anything in `path` changed, by the file system's clock: nodes' clocks differ."""
    with tempfile.TemporaryFile(dir=path.parent) as new:
        now = os.fstat(new.fileno()).st_mtime
    return now - max(entry.lstat().st_mtime for entry in [path, *path.rglob("*")])
