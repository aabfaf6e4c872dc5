"""Compares the outputs of a definition with references, quickly also when they are large."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from fuser.dialects.dtypes import DType
from fuser.nvfuser.dtypes import as_real
from fuser.nvfuser.errors import InputError
from fuser.runtime.accuracy import mismatch, tolerance
from fuser.runtime.libraries.torch import FROM_TORCH, LIBRARY
from fuser.tracing.session import where

MOST_COMPARED = 1 << 20
"""Of a larger output, only about this many elements are copied to the host and judged there."""
SAMPLE = 1 << 16
"""How many elements of such an output are drawn to estimate their typical size."""


def compare(
    outputs: Sequence[Any], references: Sequence[Any], inputs: Sequence[Any], made: Sequence[DType]
) -> None:
    """Raises if an output is off. `made` are the types that values were rounded to on their way."""
    if len(outputs) != len(references):
        counts = f"{len(outputs)} outputs, and {len(references)} references"
        raise InputError(f"there are {counts}", where())
    tensors = [as_real(x) for x in inputs if isinstance(x, torch.Tensor)]
    dtypes = [*made, *(FROM_TORCH[x.dtype] for x in tensors)]
    through = max((t.numpy for t in dtypes if t.kind == "f"), key=tolerance, default=None)
    terms = max((n for x in tensors for n in x.shape), default=1)
    for position, (output, reference) in enumerate(zip(outputs, references, strict=True)):
        per_output = max((x.numel() // max(output.numel(), 1) for x in tensors), default=1)
        got, wanted = as_real(output), as_real(torch.as_tensor(reference))
        scale = 0.0
        if got.numel() > MOST_COMPARED and got.shape == wanted.shape:
            scale = _typical_size(wanted)
            got, wanted = _worst_of_each_run(got, wanted, scale)
        arrays, reduction = map(LIBRARY.to_numpy, (got, wanted)), max(terms, per_output)
        if problem := mismatch(*arrays, reduction=reduction, through=through, scale=scale):
            raise InputError(f"output {position}: {problem}", where())


def _typical_size(reference: Any) -> float:
    """The median size of the finite, nonzero elements, judged from a random sample of them."""
    places = torch.randint(reference.numel(), [SAMPLE], generator=torch.Generator().manual_seed(0))
    sizes = reference.reshape(-1)[places.to(reference.device)].double().abs()
    return float(sizes[sizes.isfinite() & (sizes > 0)].median().nan_to_num())


def _worst_of_each_run(output: Any, reference: Any, scale: float) -> tuple[Any, Any]:
    """Cuts both tensors into runs, and keeps the element of each that is furthest off."""
    got, wanted = output.reshape(-1), reference.to(output.device).reshape(-1)
    run, worst = output.numel() // MOST_COMPARED + 1, []
    for start in range(0, len(got), step := run * MOST_COMPARED // 16):
        a, b = (x[start : start + step].double() for x in (got, wanted))
        error = ((a - b).abs() / (scale + b.abs())).nan_to_num(math.inf)
        error = torch.where((a == b) | (a.isnan() & b.isnan()), -1, error)
        rows = torch.nn.functional.pad(error, (0, -len(error) % run), value=-1).view(-1, run)
        worst.append(start + torch.arange(len(rows), device=got.device) * run + rows.argmax(1))
    return got[torch.cat(worst)], wanted[torch.cat(worst)]
