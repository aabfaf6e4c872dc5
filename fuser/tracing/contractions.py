"""Matrix products and their relatives. Narrow floats accumulate in float32."""

from __future__ import annotations

import string
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from xdsl.ir import SSAValue

from fuser.dialects.index import Expr, estimate, product
from fuser.dialects.tensor.builder import shape_of
from fuser.dialects.types import dtype_of
from fuser.tracing.promotion import as_tracer, as_value, check_cast, common_dtype, dtype_from, widen
from fuser.tracing.session import broadcast, broadcast_shapes, builder, conform, spell
from fuser.tracing.shapes import diagonal
from fuser.tracing.stand_in import implements
from fuser.tracing.tracer import Tracer

Labels = Sequence[Any]


def _product(left: SSAValue, right: SSAValue) -> SSAValue:
    """The product of two stacks of matrices, whose batch axes broadcast."""
    (*left_batch, m, k), (*right_batch, inner, n) = shape_of(left), shape_of(right)
    if estimate(k) != estimate(inner):
        raise ValueError(
            f"shapes {spell(shape_of(left))} and {spell(shape_of(right))} do not align"
        )
    batch = broadcast_shapes(left_batch, right_batch)
    right = conform(right, (*right_batch, k, n))
    return builder().matmul(broadcast(left, (*batch, m, k)), broadcast(right, (*batch, k, n)))


@implements(np.matmul, np.linalg.matmul)
def _matmul(x1: Any, x2: Any, dtype: Any = None) -> Tracer:
    a, b = as_tracer(x1), as_tracer(x2)
    if not a.ndim or not b.ndim:
        raise ValueError("an operand has rank 0; use `*`")
    result = common_dtype(a, b) if dtype is None else dtype_from(dtype)
    left, right = a[None] if a.ndim == 1 else a, b[:, None] if b.ndim == 1 else b
    value = _product(as_value(left, result), as_value(right, result))
    *batch, m, n = shape_of(value)
    shape = (*batch, *[m][: a.ndim - 1], *[n][: b.ndim - 1])
    return Tracer(builder().reshape(builder().cast(value, result), shape))


def _sum_over(x: SSAValue, labels: Labels, kept: Labels) -> tuple[SSAValue, Labels]:
    axes = [axis for axis, label in enumerate(labels) if label not in kept]
    total = builder().reduce("sum", widen(x), axes)[0] if axes else x
    return total, [label for label in labels if label in kept]


def _contract(
    operands: Sequence[tuple[Tracer, Labels]], output: Labels, stretches: bool = False
) -> Tracer:
    """Multiplies the operands from left to right, and sums over the labels not in `output`.

    With `stretches`, an axis of extent 1 broadcasts to the others that have its label.
    """
    b, dtype = builder(), common_dtype(*(x.place.dtype for x, _ in operands))
    extents: dict[Any, Expr] = {}
    for x, labels in operands:
        for label, extent in zip(labels, x.place.shape, strict=True):
            extents[label] = broadcast_shapes([extents.get(label, extent)], [extent])[0]
    fit = broadcast if stretches else conform
    terms = [(fit(as_value(x, dtype), [extents[i] for i in ls]), ls) for x, ls in operands]

    def arrange(x: SSAValue, labels: Labels, *groups: Labels) -> SSAValue:
        x = b.permute(x, [labels.index(label) for group in groups for label in group])
        return b.reshape(x, [product(extents[label] for label in group) for group in groups])

    left, ours = terms[0]
    for position, (right, theirs) in enumerate(terms[1:], 2):
        later = [*output, *(label for _, labels in terms[position:] for label in labels)]
        left, ours = _sum_over(left, ours, [*theirs, *later])
        right, theirs = _sum_over(right, theirs, [*ours, *later])
        if dtype_of(left) is not dtype_of(right):
            left, right = widen(left), widen(right)
        batch = [label for label in ours if label in theirs and label in later]
        summed = [label for label in ours if label in theirs and label not in later]
        rows, columns = [i for i in ours if i not in theirs], [i for i in theirs if i not in ours]
        outer = [[label] for label in batch]
        left, right = (
            arrange(left, ours, *outer, rows, summed),
            arrange(right, theirs, *outer, summed, columns),
        )
        ours = [*batch, *rows, *columns]
        both = b.matmul(left, right) if summed else b.map("mul", widen(left), widen(right))
        left = b.reshape(both, [extents[label] for label in ours])
    left, ours = _sum_over(left, ours, output)
    return Tracer(b.cast(arrange(left, ours, *([label] for label in output)), dtype))


@implements(np.tensordot)
def _tensordot_as_array(a: Any, b: Any, axes: Any = 2) -> Tracer:
    """Unlike the other products, it gives an array of rank 0 and no scalar."""
    return Tracer(_tensordot(a, b, axes).place)


def _tensordot(a: Any, b: Any, axes: Any = 2) -> Tracer:
    x, y = as_tracer(a), as_tracer(b)
    mine, theirs = axes if np.iterable(axes) else (range(x.ndim - axes, x.ndim), range(axes))
    mine, theirs = normalize_axis_tuple(mine, x.ndim), normalize_axis_tuple(theirs, y.ndim)
    shared = dict(zip(theirs, mine, strict=True))
    right = [shared.get(axis, x.ndim + axis) for axis in range(y.ndim)]
    output = [label for label in (*range(x.ndim), *right) if label not in mine]
    return _contract([(x, range(x.ndim)), (y, right)], output)


@implements(np.dot)
def _dot(a: Any, b: Any) -> Tracer:
    ranks = as_tracer(a).ndim, as_tracer(b).ndim
    return _tensordot(a, b, 0 if 0 in ranks else (-1, max(ranks[1] - 2, 0)))


@implements(np.inner)
def _inner(a: Any, b: Any) -> Tracer:
    return _tensordot(a, b, (-1, -1) if as_tracer(a).ndim and as_tracer(b).ndim else 0)


@implements(np.outer)
def _outer(a: Any, b: Any) -> Tracer:
    return _tensordot(as_tracer(a).ravel(), as_tracer(b).ravel(), 0)


@implements(np.vdot)
def _vdot(a: Any, b: Any) -> Tracer:
    return _tensordot(as_tracer(a).ravel(), as_tracer(b).ravel(), 1)


@implements(np.vecdot)
def _vecdot(x1: Any, x2: Any, axis: int = -1) -> Any:
    a, b = (as_tracer(x).transpose(_last(axis, as_tracer(x).ndim)) for x in (x1, x2))
    return _matmul(a[..., None, :], b[..., None])[..., 0, 0][()]


def _last(axis: int, rank: int) -> list[int]:
    """The order of axes in which this one comes last."""
    return sorted(range(rank), key=normalize_axis_tuple(axis, rank).__contains__)


def _labels(term: str, spare: int) -> list[Any]:
    """The label of each axis: its letter, or a negative number for the `spare` ones of a `...`."""
    head, dots, tail = term.partition("...")
    if not set(head + tail) <= set(string.ascii_letters):
        raise ValueError(f"'{term}' is not a valid subscript")
    return [*head, *range(-spare if dots else 0, 0), *tail]


@implements(np.einsum)
def _einsum(subscripts: Any, *arrays: Any, dtype: Any = None, optimize: Any = False) -> Tracer:
    if not isinstance(subscripts, str):
        raise TypeError("give the subscripts as a string")
    inputs, arrow, result = subscripts.replace(" ", "").partition("->")
    if inputs.count(",") + 1 != len(arrays):
        raise ValueError(f"'{subscripts}' is not for {len(arrays)} operands")
    operands: list[tuple[Tracer, Labels]] = []
    for term, array in zip(inputs.split(","), arrays, strict=True):
        x = as_tracer(array)
        if dtype is not None:
            check_cast(x, dtype_from(dtype), "safe")
        labels = _labels(term, x.ndim - len(term.replace("...", "")))
        if len(labels) != x.ndim:
            raise ValueError(f"'{term}' is not for an array of rank {x.ndim}")
        while repeated := [label for label in labels if labels.count(label) > 1]:
            first = labels.index(repeated[0])
            axes = first, labels.index(repeated[0], first + 1)
            if x.shape[axes[0]] != x.shape[axes[1]]:
                raise ValueError(f"the axes named '{repeated[0]}' differ in size")
            x = diagonal(x, 0, *axes, writable=True)
            labels = [*(label for i, label in enumerate(labels) if i not in axes), repeated[0]]
        operands.append((x, labels))
    seen = {label for _, labels in operands for label in labels}
    if not arrow:
        once = [letter for letter, n in Counter(inputs).items() if n == 1 and letter.isalpha()]
        result = "..." + "".join(sorted(once))
    output = _labels(result, sum(isinstance(label, int) for label in seen))
    if len(set(output)) < len(output) or not seen.issuperset(output):
        raise ValueError(f"'{result}' repeats a subscript, or has one that no operand has")
    if len(operands) == 1 and output and len(output) == len(seen):  # Nothing is summed: a view.
        ((x, own),) = operands
        return Tracer(x.place.permute([own.index(label) for label in output]))
    if dtype is not None:
        operands = [(Tracer(as_value(x, dtype_from(dtype))), labels) for x, labels in operands]
    return _contract(operands, output, stretches=True)
