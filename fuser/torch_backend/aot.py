"""What the backend takes from PyTorch's private API, as of versions 2.11 to 2.13.

Only `cuda_graphs` has private imports of its own, because they are slow to load.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch._decomp import _core_aten_decompositions_post_autograd, get_decompositions
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._higher_order_ops.auto_functionalize import auto_functionalized_v2
from torch._ops import HigherOrderOperator, OpOverload
from torch._prims_common import suggest_memory_format
from torch.autograd import forward_ad
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, statically_known_true
from torch.fx.node import _side_effectful_functions
from torch.nn.attention.flex_attention import _vmap_for_bhqkv
from torch.utils._python_dispatch import _disable_current_modes, is_traceable_wrapper_subclass
from torch.utils._pytree import tree_leaves
from torch.utils._sympy.printers import PythonPrinter
from torch.utils.checkpoint import CheckpointPolicy

Boxed = Callable[[list[Any]], Sequence[Any]]
"""A compiled graph. It empties the list of arguments, so that each can be freed when it is done."""
Compiler = Callable[[GraphModule], Boxed]

_UNKNOWN_SIZE = 1024
_COPIED = "_only_clone_these_bases"

reinterpret = torch._C._dynamo.guards._reinterpret_tensor
"""`reinterpret(x, shape, strides, elements_further_on)` shares the memory of `x`."""
is_subclass = is_traceable_wrapper_subclass
memory_format = suggest_memory_format
in_function_transform = torch._C._are_functorch_transforms_active
ON_COPIES = auto_functionalized_v2
"""The call of a custom op that updates arguments. It gives the op copies, and returns those too."""
without_autocast = torch._C._DisableAutocast
graph_is_retained = torch._C._autograd._get_current_graph_task_keep_graph


def trace(
    module: GraphModule,
    inputs: Sequence[Any],
    decompositions: dict[Any, Callable[..., Any]],
    rewrite: Callable[[GraphModule], None],
    reconcile: Callable[[GraphModule, GraphModule], None],
    forward: Callable[[GraphModule, GraphModule | None], Boxed],
    backward: Compiler,
    record: Callable[..., Boxed] | None = None,
) -> Callable[..., Any]:
    """Turns Dynamo's graph into graphs of ATen ops, and has each compiled.

    `rewrite` sees the whole program once: in training, before it is cut into forward and backward.
    `reconcile` sees those two graphs right after the cut.
    `forward` is also shown the backward graph, if there is one.
    `backward` must accept None for the gradient of an output that the loss does not depend on.
    `record` wraps each compiled graph in a CUDA graph. With it, such a gradient is zeros instead.
    """

    later: list[GraphModule] = []

    def partition(joint: GraphModule, *args: Any, **kwargs: Any) -> Any:
        rewrite(joint)
        halves = min_cut_rematerialization_partition(joint, *args, **kwargs)
        reconcile(*halves)
        later.append(halves[1])
        return halves

    def training(graph: GraphModule) -> Boxed:
        return forward(graph, later.pop())

    def inference(graph: GraphModule) -> Boxed:
        rewrite(graph)
        return forward(graph, None)

    compiled = aot_autograd(
        fw_compiler=_boxed(training, record, "forward"),
        bw_compiler=_boxed(backward, record, "backward"),
        inference_compiler=_boxed(inference, record, "inference"),
        partition_fn=partition,
        decompositions=decompositions,
        keep_inference_input_mutations=True,
    )(module, inputs)
    return _without_zero_gradients(compiled) if torch.is_grad_enabled() and not record else compiled


def _boxed(
    compiler: Compiler, record: Callable[..., Boxed] | None, kind: str
) -> Callable[..., Boxed]:
    def compile_graph(module: GraphModule, example_inputs: object) -> Boxed:
        run = compiler(module)
        run = record(run, module, example_inputs, kind) if record else run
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


def always_recompute(node: Node) -> None:
    """Has the backward pass compute a node again, unless the user's checkpointing has decided."""
    node.meta.setdefault("recompute", CheckpointPolicy.MUST_RECOMPUTE)


def traced_value(node: Node) -> Any:
    """The fake tensor, or other value, that Dynamo saw for a node of its graph."""
    return node.meta.get("example_value")


def has_attention_kernel(
    operands: Sequence[Any], mask: Any, dropout: float, is_causal: bool, enable_gqa: bool
) -> bool:
    """Whether `scaled_dot_product_attention` has a fused kernel for these fake arguments."""
    if operands[0].device.type != "cuda":
        return not dropout
    cuda = torch.backends.cuda
    call = cuda.SDPAParams(*operands, mask, dropout, is_causal, enable_gqa)
    tests = (
        cuda.can_use_cudnn_attention,
        cuda.can_use_flash_attention,
        cuda.can_use_efficient_attention,
    )
    return any(test(call) for test in tests)


def at_each_score(
    function: Callable[..., Any],
    scores: tuple[Any, ...],
    place: Sequence[Any],
    buffers: tuple[Any, ...],
) -> Any:
    """Applies a `score_mod` or a `mask_mod` at every batch, head, query and key."""
    mapped = _vmap_for_bhqkv(function, (0,) * len(scores), (None,) * len(buffers))
    with TransformGetItemToIndex():
        return mapped(*scores, *place, *buffers)


def traced_values(module: GraphModule) -> list[Any]:
    """The fake tensors, and other values, that Dynamo saw in its graph."""
    return list(tree_leaves([*map(traced_value, module.graph.nodes)]))


def gradient_positions(backward: Graph) -> list[int]:
    """Which arguments of a backward graph are the gradients of the outputs."""
    inputs = enumerate(backward.find_nodes(op="placeholder"))
    tensors = [(i, x) for i, x in inputs if isinstance(x.meta.get("val"), torch.Tensor)]
    return [i for i, x in tensors if x.name.startswith("tangents_") and "token" not in x.name]


def donated_positions() -> list[int]:
    """Which arguments of the backward graph that is being compiled nothing else refers to."""
    context = torch._guards.TracingContext.try_get()
    return list((context and context.fw_metadata and context.fw_metadata.bw_donated_idxs) or ())


def arguments_by_name(node: Node) -> dict[str, Any]:
    """The arguments of a call of an op, with the defaults of those that it leaves out."""
    schema = node.target._schema.arguments
    defaults = {x.name: x.default_value for x in schema}
    return defaults | dict(zip(defaults, node.args, strict=False)) | dict(node.kwargs)


def set_arguments(node: Node, values: Mapping[str, Any]) -> None:
    schema = node.target._schema.arguments
    node.args = tuple(values[x.name] for x in schema if not x.kwarg_only)
    node.kwargs = {x.name: values[x.name] for x in schema if x.kwarg_only}


def is_view(node: Node) -> bool:
    if not isinstance(node.target, OpOverload):
        return False
    return node.target.is_view or node.target is torch.ops.aten._unsafe_view.default


def updated_copies(node: Node) -> list[tuple[Node, Node | None]]:
    """Each tensor that a call of `ON_COPIES` copies, and the node for its new value, if any."""
    bases, parts = node.kwargs["_all_bases"], {user.args[1]: user for user in node.users}
    first = len(node.meta["val"]) - len(bases)
    return [(base, parts.get(first + number)) for number, base in enumerate(bases)]


def update_original(node: Node, number: int) -> None:
    """Has a call of `ON_COPIES` make no copy of one of its tensors."""
    node.update_kwarg(_COPIED, tuple(other for other in _copied(node) if other != number))


def _copied(node: Node) -> Sequence[int]:
    numbers: Sequence[int] = node.kwargs.get(_COPIED, range(len(node.kwargs["_all_bases"])))
    return numbers


def written_arguments(node: Node) -> list[Node]:
    """The arguments that an op may update. One that returns nothing may update any of them."""
    if node.target is ON_COPIES:
        return [x for i, x in enumerate(node.kwargs["_all_bases"]) if i not in _copied(node)]
    if not isinstance(node.target, OpOverload):
        return []
    schema = node.target._schema
    if not schema.is_mutable:
        return [] if schema.returns or "assert" in schema.name else node.all_input_nodes
    given = arguments_by_name(node)
    written = [given[x.name] for x in schema.arguments if x.alias_info and x.alias_info.is_write]
    return [x for x in tree_leaves(written) if isinstance(x, Node)]


def has_unknown_effects(node: Node) -> bool:
    """Whether a call may do more than its schema says, as waiting for a stream or an event does."""
    target = node.target
    if isinstance(target, OpOverload):
        if "assert" in target.name() or target.namespace == "aten" or "c10d" in target.namespace:
            return False
        acts_alone = not target._schema.returns and not target._schema.is_mutable
        return acts_alone or target in _side_effectful_functions
    return isinstance(target, HigherOrderOperator) and (
        target in _side_effectful_functions or target.name() in ("with_effects", "control_deps")
    )


def in_forward_mode() -> bool:
    """Whether tensors may carry tangents now."""
    return bool(forward_ad._current_level >= 0)


def is_backward(node: Node) -> bool:
    """Whether a node of a joint graph was traced as part of the backward pass."""
    return node.meta.get("partitioner_tag") in ("is_backward", "must_be_in_backward")


def keep_in_backward(node: Node) -> None:
    node.meta["partitioner_tag"] = "must_be_in_backward"


def is_seeded(node: Node) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())


def called_function(node: Node) -> str:
    """The name of the function whose call in the user's code gave rise to `node`, or ""."""
    stack = node.meta.get("source_fn_stack")
    return str(getattr(stack[-1][1], "__name__", "")) if stack else ""


def dense(x: Any) -> Any:
    """`x`, or a copy of it if its memory is not its value: a ZeroTensor has none, for one."""
    if type(x) is not torch.Tensor or not (x._is_zerotensor() or x.is_neg()):
        return x
    if x.is_neg():
        return x.resolve_neg()
    return torch.zeros(x.shape, dtype=x.dtype, device=x.device)


def fills_storage(x: torch.Tensor) -> bool:
    return known_equal(x.numel() * x.element_size(), x.untyped_storage().nbytes())


@contextlib.contextmanager
def real_tensors() -> Iterator[None]:
    """Inside, no dispatch mode sees an op: neither the tracer's nor the user's."""
    with _disable_current_modes():
        yield


@contextlib.contextmanager
def fake_tensors(like: torch.Tensor) -> Iterator[None]:
    """Inside, ops run on the fake tensors of the trace that made `like`."""
    with like.fake_mode, enable_python_dispatcher(), without_autocast(), torch.no_grad():
        yield


def waits_for(node: Node) -> list[Node]:
    """The nodes that end the collective which `node` starts, if it starts one."""
    if "c10d" not in getattr(node.target, "namespace", ""):
        return []
    return [*node.users, *(later for user in node.users for later in user.users)]


def known_equal(a: Any, b: Any) -> bool:
    """Whether two sizes are equal in every call. It adds no guard."""
    return bool(statically_known_true(a == b))


def has_sizes_from_data(graph: Graph) -> bool:
    """Whether the size of some tensor is known only once an op such as `nonzero` has run."""
    values = (node.meta.get("val") for node in graph.nodes)
    return any(free_unbacked_symbols(x) for x in values if isinstance(x, torch.Tensor))


def equate_factors(graph: Graph) -> None:
    """Strengthens a guard `a * b == c * d` to `a == c` and `b == d`, if this call satisfies those.

    Such a guard arises when logits and labels are both flattened. The tensor dialect cannot use an
    equation between products, but PyTorch replaces one of two equal symbols by the other.
    """
    inputs = (node.meta.get("val") for node in graph.find_nodes(op="placeholder"))
    sizes = {formula(x): x for x in inputs if isinstance(x, torch.SymInt) and x.node.has_hint()}
    for sides in [sides for x in [*sizes.values()][:1] for sides in equations(x)]:
        if all(side.is_Mul and sizes.keys() >= side.free_symbols for side in sides):
            left, right = (sorted(map(sizes.get, x.free_symbols), key=hint) for x in sides)
            if [*map(hint, left)] == [*map(hint, right)]:
                for a, b in zip(left, right, strict=True):
                    bool(a == b)  # Asking for the truth of a comparison adds it as a guard.


def equations(size: Any) -> list[tuple[Any, Any]]:
    """The pairs of formulas that Dynamo checks to be equal, in the trace that a SymInt is from."""
    return [guard.expr.args for guard in size.node.shape_env.guards if guard.expr.is_Equality]


def settle_length(node: Node, length: int) -> None:
    """Tells the trace the length of a node's result, which it took to depend on data."""
    torch._check(node.meta["val"].shape[0] == length)
    node.meta.pop("unbacked_bindings", None)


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
