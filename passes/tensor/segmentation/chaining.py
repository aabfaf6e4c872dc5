"""Makes one group of each chain, or finds out why it has to be cut."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from fuser.dialects.index import estimate
from fuser.dialects.op import ops_in
from fuser.dialects.tensor.builder import shape_of
from fuser.dialects.tensor.compute import ReduceOp
from fuser.dialects.tensor.host import FuncOp
from fuser.dialects.types import dtype_of
from fuser.passes.iterdomain.schedulers.chain.plan import MOST_FEATURES
from fuser.passes.tensor.chains import Candidate, candidates
from fuser.passes.tensor.graph import made_from
from fuser.passes.tensor.segmentation.classify import chain_objection
from fuser.passes.tensor.segmentation.cuts import choose_cuts
from fuser.passes.tensor.segmentation.layout import strewn_biases
from fuser.passes.tensor.segmentation.plan import Group, Plan


class Objection(NamedTuple):
    """Why a chain is not one kernel. It is cut, or else several kernels each compute its scores."""

    reason: str
    is_cut: bool = True


def plan_with_chains(function: FuncOp) -> tuple[Plan, dict[Candidate, Objection]]:
    """A plan that keeps all the chains that it can, and the objections to the others.

    A chain that is cut frees its products, which may then be part of other chains.
    """
    cut: dict[Candidate, Objection] = {}
    while True:
        chains = candidates(ops_in(function.body), {op for chain in cut for op in chain.firsts})
        biases, known = strewn_biases(chains), dict[object, str]()
        plan = Plan(function, choose_cuts(function, chains, biases), biases)
        found = {chain: why for chain in chains if (why := _keep(plan, chain, known))}
        if not any(why.is_cut for why in found.values()):
            return plan, cut | found
        cut |= {chain: why for chain, why in found.items() if why.is_cut}


def _keep(plan: Plan, chain: Candidate, known: dict[object, str]) -> Objection | None:
    """Merges the groups that end a chain, or says why they cannot merge.

    Each of them computes the scores for itself, so only those that need each other have to merge.
    Even those may stay apart, if to compute the scores again is quicker than to store them.
    """
    if any(value in plan.home for value in chain.scores):
        return Objection("the work between its products is too long for one kernel")
    ends = dict.fromkeys(
        plan.producer[v] for end in chain.ends for v in end.results if v in plan.producer
    )

    def objection(groups: Sequence[Group]) -> str:
        if (key := plan.key(union := plan.union(groups))) not in known:
            kernel = plan.outline(union, "candidate", plan.buffers(union))
            known[key] = chain_objection(kernel, plan.target)
        return known[key]

    walks: list[list[Group]] = []
    repeated = None
    for groups in _connected(plan, list(ends)):
        if not (why := objection(groups)):
            walks.append(groups)
        elif _may_repeat(chain) and not any(objection([group]) for group in groups):
            walks += [[group] for group in groups]
            repeated = Objection(why, is_cut=False)
        else:
            return Objection(why)
    kept: list[Group] = []
    for groups in walks:
        whole: Group | None = groups[0]
        for group in groups[1:]:
            whole = whole and _merged(plan, whole, group)
        if whole is None:
            return Objection("other work lies between its reductions")
        for other in kept:  # Those that walk the scores alike compute them only once.
            if not objection([other, whole]) and (both := _merged(plan, other, whole)):
                kept.remove(other)
                whole = both
                break
        kept.append(whole)
    return repeated


def _may_repeat(chain: Candidate) -> bool:
    """Whether several kernels may each compute the scores, and pass on only their reductions.

    That pays on tensor cores, for many scores with a short K. A maximum must not be rounded on its
    way, since the scores that it is compared with are not.
    """
    is_cheap = all(
        dtype_of(op.left).size <= 2 and estimate(shape_of(op.left)[-1]) <= MOST_FEATURES
        for op in chain.firsts
    )
    extremes = (e.results[0] for e in chain.ends if isinstance(e, ReduceOp) and e.reducer != "sum")
    returning = made_from(extremes, chain.inputs())
    is_rounded = any(
        dtype_of(value).is_narrow_float for value in returning if value not in chain.scores
    )
    return is_cheap and chain.outweighs_operands and not is_rounded


def _merged(plan: Plan, a: Group, b: Group) -> Group | None:
    if not plan.order.make_adjacent(a, b):
        return None
    pair = sorted((a, b), key=plan.order.position.__getitem__)
    plan.merge(pair, union := plan.union(pair))
    return union


def _connected(plan: Plan, groups: Sequence[Group]) -> list[list[Group]]:
    """The sets of groups that read each other's results, each in order."""
    sets: list[list[Group]] = []
    for group in sorted(groups, key=plan.order.position.__getitem__):
        before = plan.order.before[group].keys()
        earlier = [members for members in sets if not before.isdisjoint(members)]
        sets = [members for members in sets if members not in earlier]
        sets.append([*(member for members in earlier for member in members), group])
    return sets
