"""A bounded table for the paths that every call takes."""

from __future__ import annotations

import threading
from typing import TypeVar

T = TypeVar("T")


class Memo(dict[object, T]):
    """It is as quick to read as a dict, and takes no lock then. The oldest entry leaves first."""

    def __init__(self, limit: int) -> None:
        self._limit, self._lock = limit, threading.Lock()

    def put(self, key: object, value: T) -> T:
        with self._lock:
            self[key] = value
            if len(self) > self._limit:
                del self[next(iter(self))]
        return value

    def clear(self) -> None:
        with self._lock:
            super().clear()
