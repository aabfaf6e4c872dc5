"""Runs the passes on several modules at once, in worker processes.

The passes are Python, so threads would only take turns. `multiprocessing` cannot start the workers:
it forks a process that holds a GPU, or runs the user's script again. So this module is run as a
program, which imports the passes once and then forks. A worker reads IR text from its socket, and
answers with the plan and the CUDA.

Workers only save time. This process works too, and does again whatever a worker fails at, so every
error and warning is raised here, with the user's lines.
"""

from __future__ import annotations

import contextlib
import os
import pickle
import subprocess
import sys
import threading
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from multiprocessing.connection import Connection, Pipe

from xdsl.dialects.builtin import ModuleOp

from fuser.dialects.module import parse
from fuser.pipelines.pipeline import Pipeline
from fuser.runtime import disk
from fuser.runtime.environment import whole_number
from fuser.runtime.executable import Executable, Printed, dumps

MOST_WORKERS = 8
"""With more, a model's slowest region decides the time anyway."""
FEW_MODULES = 3
"""Starting the workers takes about as long as lowering this many modules."""
IDLE_SECONDS = 30
"""The workers end once they have been given nothing for this long."""


@dataclass(frozen=True)
class Job:
    """A module to lower. `text` is None if it would not tell a worker all that shapes the code."""

    key: str
    module: ModuleOp
    pipeline: Pipeline | None
    text: str | None


Build = Callable[[Job, Printed], Executable]
"""What is done with a job as soon as it is lowered, on any thread."""


def lower_all(jobs: Sequence[Job], build: Build) -> dict[str, Executable]:
    """What `build` gives for each job, by its key.

    The workers begin with the longest modules, and this process with the shortest. So it does not
    wait for the workers to start, and a few small modules are done before they have.
    """
    if sum(job.text is not None for job in jobs) >= FEW_MODULES:
        start()
    ordered, built = sorted(jobs, key=_length), {}
    sent = send(ordered[1:], build)
    for job in ordered:
        there = sent.get(job.key)
        if there is None or there.cancel() or there.exception():
            built[job.key] = build(job, _lower(job.module, job.pipeline))
        else:
            built[job.key] = there.result()
    return built


def start() -> None:
    """Starts the workers, if they are not running. They take a second or so to get ready."""
    global _pool
    most = whole_number("FUSER_WORKERS", min(MOST_WORKERS, (os.cpu_count() or 1) - 1), "processes")
    with _lock, contextlib.suppress(OSError):
        if _pool is None and most and os.name == "posix":
            _pool = _Pool(most)


def are_running() -> bool:
    return _pool is not None


def send(jobs: Sequence[Job], build: Build) -> dict[str, Future[Executable]]:
    """Hands the running workers, if any, those jobs that they can do and do not have already.

    Gives the outcomes of all jobs that they have not finished, by their keys.
    """
    portable = sorted((job for job in jobs if job.text), key=_length, reverse=True)
    with _lock:
        return _pool.submit(portable, build) if _pool else {}


def stop() -> None:
    """Has the workers end when they have done their jobs."""
    global _pool
    with _lock:
        pool, _pool = _pool, None
    if pool is not None:
        pool.close()


def _length(job: Job) -> int:
    return len(job.text or "")


def _lower(module: ModuleOp, pipeline: Pipeline | None) -> Printed:
    return Printed.of((pipeline or Pipeline.default()).run(module))


class _Pool:
    """The workers, and for each a thread that talks to it and takes no job until it is ready."""

    def __init__(self, count: int) -> None:
        ours, theirs = zip(*(Pipe() for _ in range(count)), strict=True)
        settings = {"PYTHONPATH": os.pathsep.join(map(str, sys.path)), "OPENBLAS_NUM_THREADS": "1"}
        numbers = [end.fileno() for end in theirs]
        self._process = subprocess.Popen(
            [sys.executable or "", "-P", "-m", __name__, *map(str, numbers)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            pass_fds=numbers,
            env=os.environ | settings,
        )
        self.sockets, self._unattached, self._own = ours, list(ours), threading.local()
        self._threads = ThreadPoolExecutor(count, "fuser-worker", self._attach)
        self._pending: dict[str, Future[Executable]] = {}
        self._timer = _stop_when_idle()

    def _attach(self) -> None:
        self._own.socket = self._unattached.pop()
        with contextlib.suppress(EOFError):
            self._own.socket.recv_bytes()

    def submit(self, jobs: Sequence[Job], build: Build) -> dict[str, Future[Executable]]:
        self._pending = {key: old for key, old in self._pending.items() if not old.done()}
        for job in (job for job in jobs if job.key not in self._pending):
            self._pending[job.key] = self._threads.submit(lambda x: build(x, self._lower(x)), job)
        if jobs:
            self._timer.cancel()
            self._timer = _stop_when_idle()
        return self._pending

    def _lower(self, job: Job) -> Printed:
        self._own.socket.send((disk.key_of(), job.text, job.pipeline))
        answer = pickle.loads(self._own.socket.recv_bytes())
        if not isinstance(answer, Printed):
            raise RuntimeError("the worker could not lower the module")
        return answer

    def close(self) -> None:
        self._timer.cancel()
        self._threads.shutdown()
        for socket in self.sockets:
            socket.close()
        self._process.wait()


def _stop_when_idle() -> threading.Timer:
    timer = threading.Timer(IDLE_SECONDS, stop)
    timer.daemon = True
    timer.start()
    return timer


def _forget_pool() -> None:
    """A child that the user's program forks has none of the pool's threads."""
    global _pool, _lock
    for socket in _pool.sockets if _pool else ():
        socket.close()
    _pool, _lock = None, threading.Lock()


_pool: _Pool | None = None
_lock = threading.Lock()
if os.name == "posix":
    os.register_at_fork(after_in_child=_forget_pool)


def _serve(socket: Connection) -> None:
    """What a worker does, until the other end of its socket is closed."""
    socket.send_bytes(b"ready")
    while True:
        version, text, pipeline = socket.recv()
        answer = None
        if version == disk.key_of():  # Else fuser's files have changed since the caller read them.
            with contextlib.suppress(Exception):
                answer = _lower(parse(text), pipeline)
        socket.send_bytes(dumps(answer))


def _main() -> None:
    Pipeline.default()  # This imports the passes.
    sockets = [Connection(int(number)) for number in sys.argv[1:]]
    while len(sockets) > 1 and os.fork():
        sockets.pop().close()
    own = sockets.pop()
    sockets.clear()  # A socket that another worker held open would hide the end of this one.
    warnings.simplefilter("error")
    _serve(own)


if __name__ == "__main__":
    _main()
