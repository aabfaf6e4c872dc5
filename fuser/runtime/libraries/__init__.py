"""The array libraries that fuser works with. Each is imported when one of its arrays turns up."""

from __future__ import annotations

import functools
import importlib
import sys
from typing import Any

import numpy as np

from fuser.dialects.errors import ArgumentError
from fuser.dialects.types import Array
from fuser.runtime.libraries.base import Library, Recognizer, Run, download
from fuser.runtime.libraries.numpy import NUMPY, STAGING, Staged
from fuser.runtime.view import View

__all__ = [
    "NUMPY", "STAGING", "Library", "Recognizer", "Run", "Staged", "download", "facts_of",
    "library_named", "library_of", "view_of",
]  # fmt: skip

_ARRAY_CLASSES = {"torch": "Tensor", "cupy": "ndarray", "jax": "Array"}


@functools.cache
def library_named(name: str) -> Library:
    if name == NUMPY.name:
        return NUMPY
    if name not in _ARRAY_CLASSES:
        raise ArgumentError(f"there is no array library `{name}`")
    library: Library = importlib.import_module(f"{__name__}.{name}").LIBRARY
    return library


def library_of(value: object) -> Library | None:
    """The library whose array `value` is, if it is one."""
    if isinstance(value, np.ndarray):
        return NUMPY
    if isinstance(value, Staged):
        return STAGING
    for name, kind in _ARRAY_CLASSES.items():
        if name in sys.modules and isinstance(value, getattr(sys.modules[name], kind)):
            return library_named(name)
    return None


def view_of(array: Any) -> View:
    library = library_of(array)
    if library is None:
        raise ArgumentError(f"expected a torch, CuPy, JAX or NumPy array, not {type(array)}")
    return library.view(array)


def facts_of(array: Any) -> Array:
    """The type of a real array: its dtype, shape, strides and alignment, all constant."""
    return view_of(array).facts
