"""Everything that the backend takes from PyTorch's private API, as of versions 2.11 to 2.13."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._decomp import _core_aten_decompositions_post_autograd, get_decompositions
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._ops import OpOverload
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils._sympy.printers import PythonPrinter
from torch.utils.checkpoint import CheckpointPolicy

Boxed = Callable[[list[Any]], Sequence[Any]]
"""A compiled graph. It empties the list of arguments, so that each can be freed when it is done."""
Compiler = Callable[[GraphModule], Boxed]

_UNKNOWN_SIZE = 1024


def trace(
    module: GraphModule,
    inputs: Sequence[Any],
    decompositions: dict[Any, Callable[..., Any]],
    rewrite: Callable[[GraphModule], None],
    forward: Compiler,
    backward: Compiler,
) -> Callable[..., Any]:
    """Turns Dynamo's graph into graphs of ATen ops, and has each compiled.

    `rewrite` sees the whole program once: in training, before it is cut into forward and backward.
    `backward` must accept None for the gradient of an output that the loss does not depend on.
    """

    def partition(joint: GraphModule, *args: Any, **kwargs: Any) -> Any:
        rewrite(joint)
        return min_cut_rematerialization_partition(joint, *args, **kwargs)

    def inference(graph: GraphModule) -> Boxed:
        rewrite(graph)
        return forward(graph)

    compiled = aot_autograd(
        fw_compiler=_boxed(forward),
        bw_compiler=_boxed(backward),
        inference_compiler=_boxed(inference),
        partition_fn=partition,
        decompositions=decompositions,
        keep_inference_input_mutations=True,
    )(module, inputs)
    return _without_zero_gradients(compiled) if torch.is_grad_enabled() else compiled  # type: ignore[no-any-return]


def _boxed(compiler: Compiler) -> Callable[..., Boxed]:
    def compile_graph(module: GraphModule, example_inputs: object) -> Boxed:
        run = compiler(module)
        run._boxed_call = True  # type: ignore[attr-defined]
        return run

    return compile_graph


def _without_zero_gradients(compiled: Callable[..., Any]) -> Callable[..., Any]:
    """Stops autograd from filling a tensor with zeros for each output that gets no gradient."""
    if torch._dynamo.config.compiled_autograd:
        return compiled

    def run(*args: Any) -> Any:
        first_new = torch.autograd._get_sequence_nr()
        outputs = compiled(*args)
        for output in outputs:
            node = getattr(output, "grad_fn", None)
            function = getattr(node, "_forward_cls", None)
            plain = getattr(function, "maybe_subclass_metadata", "not compiled") is None
            if node is not None and plain and node._sequence_nr() >= first_new:
                node.set_materialize_grads(False)
                break
        return outputs

    return run


@functools.cache
def stock_decompositions(*more: Any) -> dict[Any, Callable[..., Any]]:
    """PyTorch's decompositions into its core ops, and those that it has for `more`."""
    return {**_core_aten_decompositions_post_autograd(), **get_decompositions(more)}


def always_save(node: Node) -> None:
    node.meta["recompute"] = CheckpointPolicy.MUST_SAVE


def never_save(node: Node) -> None:
    node.meta["recompute"] = CheckpointPolicy.MUST_RECOMPUTE
    node.meta.setdefault("ac_graph_id", 0)


def mutates(node: Node) -> bool:
    return isinstance(node.target, OpOverload) and node.target._schema.is_mutable


def waits_for(node: Node) -> list[Node]:
    """The nodes that end the collective which `node` starts, if it starts one."""
    if "c10d" not in getattr(node.target, "namespace", ""):
        return []
    return [*node.users, *(later for user in node.users for later in user.users)]


def known_equal(a: Any, b: Any) -> bool:
    """Whether two sizes are equal in every call. It adds no guard."""
    return bool(statically_known_true(a == b))


def hint(size: Any) -> int:
    """The value that a size had when the graph was traced. It adds no guard."""
    known = size.node.hint if isinstance(size, torch.SymInt) else size
    return _UNKNOWN_SIZE if known is None else int(known)


def formula(size: Any) -> Any:
    """A SymInt as a SymPy expression."""
    return size.node.expr


def lower_bound(size: Any) -> int | None:
    """The least value of a SymInt that is one symbol, unless it may be negative or is data."""
    shapes = size.node.shape_env
    lowest = shapes.var_to_range[formula(size)].lower
    return None if shapes.is_unbacked_symint(formula(size)) or lowest < 0 else int(lowest)


def to_python(size: Any) -> str:
    """Source for a SymInt, in terms of its symbols and the modules `math` and `torch`."""
    return str(PythonPrinter().doprint(formula(size)))
