"""Makes updates happen in place again, which PyTorch has traced as changes of a copy."""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Hashable

from torch.fx import Graph, Node, map_arg

from fuser.torch_backend import aot
from fuser.torch_backend.nodes import (
    EMPTY,
    aten,
    call,
    mutated,
    origin,
    packet,
    replace,
    returned,
    same_layout,
    storage,
)
from fuser.torch_backend.rules import Kind, kind_of
from fuser.torch_backend.rules.indexing import IN_PLACE


def _positions(graph: Graph) -> dict[Node, int]:
    return {node: i for i, node in enumerate(graph.nodes)}


def _reads(graph: Graph) -> dict[Hashable, list[tuple[int, Node]]]:
    """Each storage's readers, with the position at which each has finished reading.

    That is its own position, unless it is a collective, which reads until something waits for it.
    """
    position, reads = _positions(graph), defaultdict(list)
    for node in graph.nodes:
        sees_only_shape = kind_of(node) in (Kind.VIEW, Kind.SOURCE)
        for source in node.all_input_nodes:
            if not (sees_only_shape and source is node.args[0] and source not in node.args[1:]):
                end = max(position[x] for x in (node, *aot.waits_for(node)))
                reads[storage(source)].append((end, node))
    return reads


def update_in_place(graph: Graph) -> None:
    """`y = index_put(x, ...); x.copy_(y)` becomes `x.index_put_(...)`, as in a key-value cache."""
    copies = graph.find_nodes(op="call_function", target=aten.copy_.default)
    copies = [copy for copy in copies if getattr(copy.args[1], "target", None) in IN_PLACE]
    if not copies:
        return
    position, reads = _positions(graph), _reads(graph)
    writes = [storage(target) for node in graph.nodes for target in mutated(node)]
    for copy in copies:
        target, chain = copy.args[0], [copy.args[1]]
        while getattr(chain[0].args[0], "target", None) in IN_PLACE:
            chain.insert(0, chain[0].args[0])
        if chain[0].args[0] is not target or writes.count(storage(target)) > 1:
            continue
        # No update may overwrite a value that is still to be read.
        is_dead = all(
            reader is copy or end < position[update] or (reader is update and _reads_once(update))
            for update in chain
            for end, reader in reads[storage(update.args[0])]
            if reader.op != "output" or update.args[0] is not target
        )
        private = storage(chain[-1]) not in returned(graph)
        if is_dead and private and all(same_layout(update, target) for update in chain):
            for update in chain:
                replace(
                    update, call(update, IN_PLACE[update.target], *update.args, **update.kwargs)
                )
            replace(copy, copy.args[1])


def _reads_once(update: Node) -> bool:
    """Whether the update's values and indices lie in other memory than its base."""
    base, *others = update.all_input_nodes
    return base not in update.args[1:] and storage(base) not in map(storage, others)


def spare_copies_for_custom_ops(graph: Graph) -> None:
    """Lets a custom op update a tensor itself, if nothing reads the old value afterwards.

    An argument of the graph must also be due to be overwritten, and then stands for its new value.
    """
    calls = graph.find_nodes(op="call_function", target=aot.ON_COPIES)
    if not calls:
        return
    position, reads, results = _positions(graph), _reads(graph), returned(graph)
    copies = graph.find_nodes(op="call_function", target=aten.copy_.default)
    write_backs = {copy.args[0]: copy for copy in copies}
    for update in calls:
        for number, (base, new) in enumerate(aot.updated_copies(update)):
            memory, write_back = storage(base), write_backs.get(base)
            later = {x for end, x in reads[memory] if end >= position[update]}
            if later - {update, write_back} or not _is_given_once(base, update):
                continue
            if _passes_values(base):
                aot.update_original(update, number)
            elif write_back and new and write_back.args[1] is not base:
                new_reads = reads[storage(new)]
                is_over = all(end <= position[write_back] for end, _ in new_reads)
                if is_over and storage(new) not in results and same_layout(base, new):
                    aot.update_original(update, number)
                    reads[memory] = new_reads
                    replace(new, base)
    for copy in copies:
        if copy.args[0] is copy.args[1]:
            replace(copy, copy.args[0])


def _is_given_once(base: Node, update: Node) -> bool:
    given: list[Node] = []
    map_arg((update.args, update.kwargs), given.append)
    return [*map(storage, given)].count(storage(base)) == 1


def _passes_values(node: Node) -> bool:
    """Whether the node's memory is surely made by the graph, and shared only with its views."""
    node = origin(node)
    if node.target is operator.getitem:
        source = node.all_input_nodes[0]
        return source.target is aot.ON_COPIES or _passes_values(source)
    return packet(node) in EMPTY or (kind_of(node) is not None and not mutated(node))
