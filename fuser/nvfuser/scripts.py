"""A definition as Python source."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from fuser.nvfuser.record import spell

_IMPORTS = "import torch\nfrom fuser.nvfuser import DataType, FusionDefinition\n"
_DEFINE = "with FusionDefinition() as fd:\n    nvfuser_fusion(fd)\n"


def definition(lines: Sequence[str]) -> str:
    body = "".join(f"    {line}\n" for line in lines or ["pass"])
    return f"def nvfuser_fusion(fd: FusionDefinition) -> None:\n{body}"


def program(lines: Sequence[str], inputs: Sequence[Any] | None) -> str:
    parts = [_IMPORTS, definition(lines), _DEFINE]
    if inputs is not None:
        listed = "".join(f"    {_like(x)},\n" for x in inputs)
        parts.append(f"inputs = [\n{listed}]\noutputs = fd.execute(inputs)\n")
    return "\n".join(parts)


def _like(x: Any) -> str:
    """Source for a random tensor like `x`. Its integers, which may be indices, are 0 or 1."""
    if not isinstance(x, torch.Tensor):
        return spell(x)
    shape, strides = list(x.shape), list(x.stride())
    span = 1 + sum((n - 1) * step for n, step in zip(shape, strides, strict=True))
    draw = "randn(" if x.is_floating_point() or x.is_complex() else "randint(2, "
    memory = f'torch.{draw}[{span if x.numel() else 0}], device="{x.device}").to({x.dtype})'
    return f"{memory}.as_strided({shape}, {strides})"
