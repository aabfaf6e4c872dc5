"""The CUDA form of each Hopper op. A tensor map is a parameter, which `printer.py` declares."""

from __future__ import annotations

from fuser.backend_cuda.writer import Forms
from fuser.dialects.kernel import hopper

FORMS: Forms = {
    hopper.TensorMapOp: lambda out, op: None,
}
