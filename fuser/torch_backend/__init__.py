"""The backend of `torch.compile(model, backend="fuser")`.

PyTorch traces the model into graphs of ATen ops (`aot`). Each graph is rewritten a little, cut into
regions around the ops that stay with PyTorch (`regions`), and becomes one Python function
(`codegen`). A region is translated to the tensor dialect (`recipe`, `rules`) and compiled once,
however many layers repeat it (`variants`).
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch.fx import GraphModule

from fuser.torch_backend import aot, compiler, decompositions
from fuser.torch_backend.options import Options
from fuser.torch_backend.reporting import Report, report

__all__ = ["Report", "backend", "report"]


def backend(
    module: GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str = "default",
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    """Compiles a graph for Dynamo, which finds this function by its entry point."""
    chosen = Options.parse(mode, options or {})
    if not any(map(chosen.covers, aot.traced_values(module))):
        return compiler.leave_whole(module, chosen)
    return aot.trace(
        module,
        example_inputs,
        decompositions.table(),
        functools.partial(compiler.rewrite_whole, options=chosen),
        functools.partial(compiler.compile_forward, options=chosen),
        functools.partial(compiler.compile_backward, options=chosen),
    )
