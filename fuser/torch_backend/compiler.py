"""Takes one graph through its rewrites, its regions and their programs, to a Python function."""

from __future__ import annotations

import contextlib
import gc
import math
import operator
import threading
import zlib
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from fuser.dialects.types import FULL_ALIGNMENT
from fuser.runtime import workers
from fuser.torch_backend import (
    aot,
    attention,
    chains,
    complexes,
    convolutions,
    matmuls,
    ordering,
    rewrites,
    routing,
    updates,
)
from fuser.torch_backend.batches import batched
from fuser.torch_backend.codegen import generate
from fuser.torch_backend.nodes import op_name, packet, tensors, value, where
from fuser.torch_backend.options import Options
from fuser.torch_backend.overwriting import overwrite_operands
from fuser.torch_backend.recipe import Recipe, describe
from fuser.torch_backend.regions import Region, Unit, plan
from fuser.torch_backend.reporting import RECORDING, GraphReport, Left, record
from fuser.torch_backend.roles import Role, Roles
from fuser.torch_backend.rules import Kind, kind_of
from fuser.torch_backend.variants import Call, Variants

_NEVER = 1 << 30


def rewrite_whole(module: GraphModule, options: Options) -> None:
    """The rewrites that have to see forward and backward together."""
    graph = module.graph
    aot.equate_factors(graph)
    routing.count_choices(graph, options)
    routing.gather_sorted_rows(graph, options)
    complexes.split_complex(graph)
    convolutions.rewrite(graph, options)
    rewrites.seed_random_numbers(graph, options)
    rewrites.skip_round_trips(graph)
    rewrites.recompute_activation_masks(graph)
    rewrites.sum_one_hot_rows(graph)
    attention.drop_known_masks(graph)
    attention.warn_of_stored_scores(graph)
    chains.hash_dropout(graph, options)
    chains.recompute_scores(graph, options)
    if options.cuda_graphs:
        rewrites.move_numbers_to_device(module)


@aot.real_tensors()
def compile_forward(
    module: GraphModule, backward: GraphModule | None, options: Options
) -> aot.Boxed:
    planned = _Planned(module, (), options, ())
    if backward is not None and workers.are_running() and not options.autotune:
        planned.compile_ahead()
        _foresee(backward, options)
    return _compile(planned, "forward")


def compile_backward(module: GraphModule, options: Options) -> aot.Boxed:
    """Compiles when it is called, once for each set of gradients that are None."""
    gradients, donated = aot.gradient_positions(module.graph), aot.donated_positions()
    compiled: dict[tuple[int, ...], aot.Boxed] = {}
    lock = threading.Lock()

    def run(arguments: list[Any]) -> Sequence[Any]:
        missing = tuple(i for i in gradients if arguments[i] is None)
        with aot.without_autocast():
            with lock:
                if missing not in compiled:
                    with aot.real_tensors(), without_full_collections():
                        planned = _Planned(module, missing, options, donated)
                        compiled[missing] = _compile(planned, "backward")
            return compiled[missing](arguments)

    return run


def _foresee(backward: GraphModule, options: Options) -> None:
    """Has the workers begin on the regions of a backward graph.

    The backward pass then finds them in the cache, if the guess holds that the outputs beside a
    scalar loss get no gradient. Whatever is wrong with the graph is reported then.
    """
    inputs = backward.graph.find_nodes(op="placeholder")
    gradients = aot.gradient_positions(backward.graph)
    others = [i for i in gradients if value(inputs[i]).ndim]
    missing = others if others != gradients and not options.cuda_graphs else []
    with contextlib.suppress(Exception), aot.without_autocast():
        _Planned(backward, missing, options, aot.donated_positions()).compile_ahead()


def copy_of(graph: Graph) -> Graph:
    copy = Graph()
    copy.output(copy.graph_copy(graph, {}))
    return copy


def leave_whole(module: GraphModule, reason: str) -> Callable[..., Any]:
    """Runs Dynamo's graph as it is."""
    calls = [node for node in module.graph.nodes if node.op.startswith("call")]
    summary = GraphReport("forward", Counter(), [_left(node, reason) for node in calls])
    return _recorded(module.forward, summary)


@contextlib.contextmanager
def without_full_collections() -> Iterator[None]:
    """Keeps the garbage collector to the young objects.

    Compiling makes so many objects that it would walk the whole heap every few seconds, which
    takes half a second once PyTorch is loaded.
    """
    young, middle, old = gc.get_threshold()
    gc.set_threshold(young, middle, _NEVER)
    try:
        yield
    finally:
        if old != _NEVER:  # Otherwise an outer call, or another thread's, restores it.
            gc.set_threshold(young, middle, old)


def _compile(planned: _Planned, kind: str) -> aot.Boxed:
    for together in planned.first_calls.values():
        Variants.compile_together(together)
    plans = [variants.compile(*call)[0].plan for variants, call in planned.calls]
    launches = sum(step.action == "call" for plan in plans for step in plan.steps)
    roles, units, regions = planned.roles, planned.units, planned.regions
    unguarded = planned.inputs if kind == "backward" else ()
    run = generate(
        planned.graph, roles, units, regions, planned.attributes, unguarded, planned.absent
    )
    distinct = dict.fromkeys(variants for _, variants in regions.values())
    programs = tuple(report for variants in distinct for report in variants.reports)
    fused, left = _sides(units, roles)
    return _recorded(
        run, GraphReport(kind, fused, left, len(regions), len(distinct), launches, programs)
    )


class _Planned:
    """A rewritten copy of a graph, cut into `units`, whose `regions` are not compiled yet.

    `calls` has the traced offsets and sizes of each region. `first_calls` has, for each device, the
    first call of each distinct region.
    """

    def __init__(
        self,
        module: GraphModule,
        missing: Collection[int],
        options: Options,
        donated: Collection[int],
    ) -> None:
        self.graph = graph = copy_of(module.graph)
        self.inputs = graph.find_nodes(op="placeholder")
        constants = graph.find_nodes(op="get_attr")
        self.attributes = {node: operator.attrgetter(node.target)(module) for node in constants}
        for node, constant in self.attributes.items():
            if value(node) is None and isinstance(constant, torch.Tensor):
                node.meta["val"] = constant
        self.absent = [self.inputs[i] for i in missing]
        rewrites.assume_zero(graph, self.absent)
        rewrites.read_constants_directly(graph, options)
        rewrites.fill_empty_tensors(graph)
        rewrites.drop_unused(graph)
        ordering.drop_unused_indices(graph)
        ordering.inline_combiners(graph, self.attributes)
        updates.spare_copies_for_custom_ops(graph)
        updates.update_in_place(graph)
        matmuls.pad_unaligned(graph, options)
        self.roles = Roles(graph, options)
        self.units = batched(plan(graph, self.roles), self.roles)
        overwrite_operands(graph, self.units, self.roles, [self.inputs[i] for i in donated])

        self.regions: dict[Region, tuple[Recipe, Variants]] = {}
        self.calls: list[tuple[Variants, Call]] = []
        self.first_calls: dict[Any, dict[Variants, Call]] = {}
        self._known: dict[Hashable, Variants] = {}
        for region in (unit for unit in self.units if isinstance(unit, Region)):
            self._add(region)

    def compile_ahead(self) -> None:
        for together in self.first_calls.values():
            Variants.compile_ahead(together)

    def _add(self, region: Region) -> None:
        recipe = describe(
            region.inputs, region.steps, region.outputs, self.roles.sizes, region.overwrites
        )
        device = tensors(value(region.steps[-1]))[0].device
        if (key := (recipe.key, device)) not in self._known:
            self._known[key] = Variants(recipe, _name(region, recipe), device, self.roles.options)
        alignments = tuple(
            FULL_ALIGNMENT if array.memory == "value" else _traced_alignment(value(node))
            for node, array in zip(region.inputs, recipe.inputs, strict=True)
        )
        variants, call = self._known[key], (alignments, [v.hint or 0 for v in recipe.symbols])
        self.calls.append((variants, call))
        self.first_calls.setdefault(device, {}).setdefault(variants, call)
        self.regions[region] = recipe, variants


def _traced_alignment(x: torch.Tensor) -> int:
    return math.gcd(aot.hint(x.storage_offset()) * x.element_size(), FULL_ALIGNMENT)


def _name(region: Region, recipe: Recipe) -> str:
    """The name that a profiler shows: up to four ops, the costly kinds first, and a hash."""

    def rank(node: Node) -> int:
        kind = kind_of(node)
        return [Kind.MATMUL, Kind.REDUCTION, Kind.OTHER, Kind.POINTWISE, kind].index(kind)

    names = [packet(node).__name__.strip("_") for node in sorted(region.steps, key=rank)]
    steps = [
        (op_name(n), s.args, s.kwargs) for n, s in zip(region.steps, recipe.steps, strict=True)
    ]
    mark = f"r{zlib.crc32(str((steps, recipe.outputs, recipe.arrays)).encode()) % (1 << 24):06x}"
    return "_".join([*[name for name in dict.fromkeys(names) if name != "getitem"][:4], mark])


def _sides(units: Sequence[Unit], roles: Roles) -> tuple[Counter[str], list[Left]]:
    """For the report: how often fuser runs each op, and the calls that PyTorch runs."""
    steps = {node: None for unit in units if isinstance(unit, Region) for node in unit.steps}
    fused = [n for n in steps if roles.of[n] is not Role.VIEW and n.target is not operator.getitem]
    forced = roles.options.matmul == "torch"
    default = 'matmul="torch" was asked for' if forced else "no epilogue or split of K would win"
    left = [
        _left(node, roles.reasons.get(node, default))
        for node in units
        if isinstance(node, Node) and hasattr(node.target, "namespace")
    ]
    return Counter(map(op_name, fused)), left


def _left(node: Node, reason: str) -> Left:
    return Left(op_name(node), reason, where(node))


def _recorded(function: Callable[..., Any], summary: GraphReport) -> Callable[..., Any]:
    def run(*arguments: Any) -> Any:
        if RECORDING:
            record(summary)
        return function(*arguments)

    return run
