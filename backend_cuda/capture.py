"""Keeps objects alive for as long as a CUDA graph that is being captured can be replayed.

The graph, and each executable made from it, holds a reference to a *user object*. When the last one
goes, the driver calls a C function on a thread of its own. That function posts a semaphore, since
taking Python's lock there could deadlock. The objects are let go at a later capture.
"""

from __future__ import annotations

import ctypes
import functools
import threading
from typing import Any

from fuser.backend_cuda.bindings import cuda
from fuser.backend_cuda.driver import call

_SEMAPHORE = ctypes.c_uint64 * 8
_captures: dict[int, tuple[Any, dict[int, object]]] = {}
"""By the driver's number for a capture: its semaphore, and what it keeps."""
_lock = threading.Lock()


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)


def is_capturing(stream: int) -> bool:
    return bool(cuda.cuStreamIsCapturing(stream)[1])


def keep(stream: int, *objects: object) -> None:
    """Ties `objects` to the graph that `stream` is being captured into."""
    _, state, number, graph, *_ = cuda.cuStreamGetCaptureInfo(stream)
    if state != cuda.CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_ACTIVE:
        return  # The capture has failed. It has no valid graph, and nothing will be replayed.
    with _lock:
        if int(number) not in _captures:
            for old in [n for n, (done, _) in _captures.items() if not _libc().sem_trywait(done)]:
                del _captures[old]
            _captures[int(number)] = _posted_when_destroyed(graph), {}
        _captures[int(number)][1].update((id(x), x) for x in objects)


def _posted_when_destroyed(graph: Any) -> Any:
    semaphore = _SEMAPHORE()
    _libc().sem_init(semaphore, 0, 0)
    post = ctypes.cast(_libc().sem_post, ctypes.c_void_p).value
    no_sync = int(cuda.CUuserObject_flags.CU_USER_OBJECT_NO_DESTRUCTOR_SYNC)
    owner = call(cuda.cuUserObjectCreate, ctypes.addressof(semaphore), post, 1, no_sync)
    move = int(cuda.CUuserObjectRetain_flags.CU_GRAPH_USER_OBJECT_MOVE)
    call(cuda.cuGraphRetainUserObject, graph, owner, 1, move)
    return semaphore
