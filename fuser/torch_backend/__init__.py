"""The backend of `torch.compile(model, backend="fuser")`.

A graph passes through these modules:

1. `decompositions`, `written_out`, `scans` and `resizing` replace a few calls in Dynamo's graph,
   before autograd sees them.
2. `aot` has PyTorch trace forward and backward to ATen ops, with the table of `decompositions`.
3. `routing`, `complexes`, `convolutions`, `layouts`, `attention`, `chains`, `rewrites` and
   `updates` change those ops.
4. `roles` decides which ops fuser takes. `slots`, `regions` and `batches` group them into regions,
   between the calls that stay with PyTorch.
5. `recipe` and `rules` translate a region to the tensor dialect, and `variants` compiles it once,
   however many layers repeat it.
6. `codegen` writes the Python function that calls the regions and PyTorch in turn.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from fuser.runtime import workers
from fuser.torch_backend import aot, compiler, decompositions, resizing, rewrites, scans
from fuser.torch_backend.options import Options
from fuser.torch_backend.reporting import Report, report
from fuser.torch_backend.written_out import write_out_attention

__all__ = ["Report", "backend", "report"]

MANY_NODES = 64
"""For a graph of this size, the workers get ready while PyTorch traces it."""


def backend(
    module: GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str = "default",
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    """Compiles a graph for Dynamo, which finds this function by its entry point."""
    chosen = Options.parse(mode, options or {})
    if reason := _obstacle(module, example_inputs, chosen):
        return compiler.leave_whole(module, reason)
    if chosen.device == "cuda" and not chosen.autotune and len(module.graph.nodes) >= MANY_NODES:
        workers.start()
    original = compiler.copy_of(module.graph)
    as_written = functools.cache(
        lambda: compiler.leave_whole(GraphModule(module, original), "forward-mode autograd is on")
    )
    decompositions.check_one_hot(module)
    decompositions.gather_bags(module, chosen)
    write_out_attention(module, chosen)
    scans.replace_gradients(module, chosen)
    resizing.replace_gradients(module, chosen)
    module.recompile()
    with compiler.without_full_collections():
        compiled = aot.trace(
            module,
            example_inputs,
            decompositions.table(),
            functools.partial(compiler.rewrite_whole, options=chosen),
            rewrites.save_values_before_updates,
            functools.partial(compiler.compile_forward, options=chosen),
            functools.partial(compiler.compile_backward, options=chosen),
            _recorder() if chosen.cuda_graphs and chosen.device == "cuda" else None,
        )
    return lambda *args: (as_written() if aot.in_forward_mode() else compiled)(*args)


def _recorder() -> Callable[..., Any]:
    from fuser.torch_backend.cuda_graphs import Recorder  # It imports much of Inductor.

    return Recorder()


def _obstacle(module: GraphModule, inputs: Sequence[Any], options: Options) -> str:
    """Why none of a graph is compiled, or "". Dynamo guards the kinds of its inputs."""
    values = [x for x in (*inputs, *aot.traced_values(module)) if isinstance(x, torch.Tensor)]
    if not any(map(options.covers, values)):
        return f"no tensor of its graph is on {options.device_type}"
    if any(x.is_nested for x in values):
        return "its graph has a nested tensor"
    if any(aot.dense(x) is not x for x in inputs):
        return "an input of its graph is a ZeroTensor, or is lazily negated"
    return ""
