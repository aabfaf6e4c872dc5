"""Compares the outputs of a definition with references, quickly also when they are large."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from fuser.dialects.dtypes import DType
from fuser.nvfuser.errors import InputError
from fuser.runtime.accuracy import mismatch, tolerance
from fuser.runtime.libraries.torch import FROM_TORCH, LIBRARY
from fuser.tracing.session import where

MOST_COMPARED = 1 << 20


def compare(
    outputs: Sequence[Any], references: Sequence[Any], inputs: Sequence[Any], made: Sequence[DType]
) -> None:
    """`made` are the types that values were rounded to on their way."""
    if len(outputs) != len(references):
        counts = f"{len(outputs)} outputs, and {len(references)} references"
        raise InputError(f"there are {counts}", where())
    tensors = [_real(x) for x in inputs if isinstance(x, torch.Tensor)]
    dtypes = [*made, *(FROM_TORCH[x.dtype] for x in tensors)]
    through = max((t.numpy for t in dtypes if t.kind == "f"), key=tolerance, default=None)
    terms = max((n for x in tensors for n in x.shape), default=1)
    for position, (output, reference) in enumerate(zip(outputs, references, strict=True)):
        per_output = max((x.numel() // max(output.numel(), 1) for x in tensors), default=1)
        actual, exact = map(
            LIBRARY.to_numpy, _telling(_real(output), _real(torch.as_tensor(reference)))
        )
        if problem := mismatch(actual, exact, reduction=max(terms, per_output), through=through):
            raise InputError(f"output {position}: {problem}", where())


def _real(x: Any) -> Any:
    return torch.view_as_real(x.resolve_conj()) if x.is_complex() else x


def _telling(output: Any, reference: Any) -> tuple[Any, Any]:
    """Both tensors; or, if they are large, the worst element of each of many runs."""
    if output.numel() <= MOST_COMPARED or output.shape != reference.shape:
        return output, reference
    got, wanted = output.reshape(-1), reference.to(output.device).reshape(-1)
    run, worst = output.numel() // MOST_COMPARED + 1, []
    for start in range(0, len(got), step := run * MOST_COMPARED // 16):
        a, b = (x[start : start + step].double() for x in (got, wanted))
        error = torch.where((a == b) | (a.isnan() & b.isnan()), 0, (a - b).abs()) / (
            1 + b.abs().nan_to_num()
        )
        rows = torch.nn.functional.pad(error, (0, -len(error) % run)).view(-1, run)
        worst.append(start + torch.arange(len(rows), device=got.device) * run + rows.argmax(1))
    return got[torch.cat(worst)], wanted[torch.cat(worst)]
