"""Nests of tuples, lists and dicts, as functions take and return them."""

from __future__ import annotations

import collections
import copy
import math
from collections.abc import Callable
from typing import Any


class _Shape(tuple[Any, ...]):
    """Stands for a `torch.Size`, which can hold nothing but ints."""

    def numel(self) -> Any:
        return math.prod(self)


def map_leaves(change: Callable[[Any], Any], tree: Any, whole: Any = ()) -> Any:
    """The same nest, with each leaf changed, depth first and in order.

    Each container keeps its class, except that a user's own subclass of `dict` becomes a plain one.
    A nest of the class `whole` counts as a leaf.
    """
    if whole and isinstance(tree, whole):
        return change(tree)
    if isinstance(tree, dict):
        changed = {key: map_leaves(change, value, whole) for key, value in tree.items()}
        if not isinstance(tree, collections.OrderedDict | collections.defaultdict):
            return changed
        (same_kind := copy.copy(tree)).update(changed)
        return same_kind
    if isinstance(tree, tuple | list):
        items = [map_leaves(change, item, whole) for item in tree]
        is_torch_size = (type(tree).__module__, type(tree).__name__) == ("torch", "Size")
        return _Shape(items) if is_torch_size else getattr(tree, "_make", type(tree))(items)
    return change(tree)


def leaves(tree: Any, whole: Any = ()) -> list[Any]:
    if isinstance(tree, dict | tuple | list) and not isinstance(tree, whole):
        parts = tree.values() if isinstance(tree, dict) else tree
        return [leaf for part in parts for leaf in leaves(part, whole)]
    return [tree]
