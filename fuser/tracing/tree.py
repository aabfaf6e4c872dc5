"""Nests of tuples, lists and dicts, as functions take and return them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any


def map_leaves(change: Callable[[Any], Any], tree: Any) -> Any:
    """The same nest with each leaf changed, depth first and in order."""
    if isinstance(tree, dict):
        return {key: map_leaves(change, value) for key, value in tree.items()}
    if isinstance(tree, tuple | list):
        items = [map_leaves(change, item) for item in tree]
        return getattr(tree, "_make", type(tree))(items)
    return change(tree)


def leaves(tree: Any) -> list[Any]:
    found: list[Any] = []
    map_leaves(found.append, tree)
    return found
