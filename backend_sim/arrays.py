"""NumPy arrays as global memory: their spans, gaps and overlaps, and which elements are written."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

from fuser.backend_sim.buffers import WRITTEN, Buffer, Region
from fuser.backend_sim.lanes import Ints, Mask
from fuser.backend_sim.ordering import Ordering
from fuser.backend_sim.shadow import Shadow
from fuser.dialects.types import Array

T = TypeVar("T")
POISON = 0xFF


class Allocation(bytearray):
    """Memory that remembers, from launch to launch, which of its elements have been written."""

    def __init__(self, count: int, itemsize: int) -> None:
        super().__init__(bytes([POISON]) * (count * itemsize))
        self.itemsize = itemsize
        self.tags = np.zeros(count, np.int8)
        self.start = _address(np.frombuffer(self, np.uint8))


def empty(shape: Sequence[int], dtype: np.dtype[Any], strides: Sequence[int]) -> NDArray[Any]:
    """An array of which no element is written yet. Its strides count elements."""
    low, high = _extremes(shape, strides)
    memory, size = Allocation(max(high - low + 1, 1), dtype.itemsize), dtype.itemsize
    return np.ndarray(shape, dtype, memory, -low * size, [stride * size for stride in strides])


def unwritten(array: NDArray[Any]) -> Mask:
    """Which elements nothing has written, if the memory of an array came from `empty`."""
    memory = _allocation(array)
    if memory is None or memory.itemsize != array.itemsize:
        return np.zeros(array.shape, bool)
    first = (_address(array) - memory.start) // memory.itemsize
    missing: Mask = as_strided(memory.tags[first:], array.shape, _strides(array)) != WRITTEN
    return missing


def overlapping(spans: Sequence[tuple[int, int, T]]) -> Iterator[tuple[int, int, list[T]]]:
    """Merges (start, end, item) wherever they overlap."""
    ordered = sorted(spans, key=lambda span: span[:2])
    while ordered:
        start, end, first = ordered.pop(0)
        items = [first]
        while ordered and ordered[0][0] < end:
            _, stop, item = ordered.pop(0)
            end = max(end, stop)
            items.append(item)
        yield start, end, items


def global_buffers(
    views: Sequence[tuple[str, Array, NDArray[Any], bool]], order: Ordering
) -> list[Buffer]:
    """A buffer for each (name, type, array, whether it is written). Overlaps share one shadow."""
    flats = [_flatten(view) for _, _, view, _ in views]
    spans = [(_address(flat), _address(flat) + flat.nbytes, i) for i, (flat, _) in enumerate(flats)]
    buffers = {}
    for start, end, group in overlapping(spans):
        granule = math.gcd(*(n for i in group for n in (flats[i][0].itemsize, spans[i][0] - start)))
        cells = (end - start) // granule
        shadow = Shadow(order, cells, shared=False) if any(views[i][3] for i in group) else None
        region = Region(granule, shadow, _tags(views[group[0]][2], start, cells, granule))
        for i in group:
            (name, array, view, _), (flat, low) = views[i], flats[i]
            buffers[i] = Buffer(
                name, array, flat, region, low, low + len(flat) - 1, -low, array.align,
                skew=spans[i][0] - start, members=_members(view, len(flat), low),
            )  # fmt: skip
    return [buffers[i] for i in range(len(views))]


def _address(array: NDArray[Any]) -> int:
    return int(array.ctypes.data)


def _strides(array: NDArray[Any]) -> list[int]:
    return [stride // array.itemsize for stride in array.strides]


def _extremes(shape: Sequence[int], strides: Sequence[int]) -> tuple[int, int]:
    """The lowest and the highest index of an element."""
    if 0 in shape:
        return 0, -1
    reaches = [(extent - 1) * stride for extent, stride in zip(shape, strides, strict=True)]
    return sum(min(reach, 0) for reach in reaches), sum(max(reach, 0) for reach in reaches)


def _flatten(view: NDArray[Any]) -> tuple[NDArray[Any], int]:
    """All memory from the lowest element of a view to its highest, and the index of the lowest."""
    if view.flags.c_contiguous:
        return view.reshape(-1), 0
    low, high = _extremes(view.shape, _strides(view))
    upright = view[tuple(slice(None, None, -1 if stride < 0 else 1) for stride in view.strides)]
    bits = upright.view(f"u{view.itemsize}")  # as_strided does not keep bfloat16 and its like.
    return as_strided(bits, (high - low + 1,), (view.itemsize,)).view(view.dtype), low


def _members(view: NDArray[Any], span: int, low: int) -> Mask | None:
    if view.flags.forc:
        return None
    members = np.zeros(span, bool)
    as_strided(members[-low:], view.shape, _strides(view))[...] = True
    return None if members.all() else members


def _allocation(array: NDArray[Any]) -> Allocation | None:
    owner: Any = array
    while owner is not None and not isinstance(owner, Allocation):
        owner = owner.obj if isinstance(owner, memoryview) else getattr(owner, "base", None)
    return owner


def _tags(view: NDArray[Any], start: int, cells: int, granule: int) -> Ints | None:
    memory = _allocation(view)
    if memory is None:
        return None
    if memory.itemsize != granule:
        memory.tags[:] = WRITTEN
    tags = memory.tags[(start - memory.start) // memory.itemsize :][:cells]
    return None if tags.all() else tags
