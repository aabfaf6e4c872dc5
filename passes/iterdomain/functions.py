"""Reads an `iterdomain.func` into a Schedule, and writes a Schedule back as one."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, SSAValue

from fuser.dialects import scalar
from fuser.dialects.index import Var
from fuser.dialects.iterdomain.axes import AxisOp, MergeOp, Transform
from fuser.dialects.iterdomain.stages import (
    FuncOp,
    LiveOp,
    MailboxOp,
    ReadOp,
    RescaleOp,
    StageOp,
    WriteOp,
    YieldOp,
)
from fuser.dialects.op import Op, location, ops_in, set_name
from fuser.dialects.target import Target, target_of
from fuser.dialects.tensor.host import Function
from fuser.dialects.types import Array, array_of, dtype_of
from fuser.passes.iterdomain import values
from fuser.passes.iterdomain.axes import Axes, needs
from fuser.passes.iterdomain.schedule import Schedule
from fuser.passes.iterdomain.stage import Stage
from fuser.passes.iterdomain.values import Value
from fuser.passes.names import Names

_FIELDS = {name: name for name in StageOp.fields if name != "body"} | {"swizzle": "swizzle_bytes"}
"""The attribute of a Stage for each field of its op."""


def schedules(module: ModuleOp) -> Iterator[tuple[FuncOp, Schedule]]:
    """Each `iterdomain.func` of a module, and its schedule."""
    for function in ops_in(module.body.block):
        if isinstance(function, FuncOp):
            yield function, load(function, target_of(module))


def stage_ops(function: FuncOp) -> list[StageOp]:
    return [op for op in function.body.ops if isinstance(op, StageOp)]


def begin(function: Function, target: Target) -> Schedule:
    """A schedule that has the arguments of `function`, and no stages yet."""
    schedule = Schedule(target, Axes(Names.in_scope(function)))
    for at, argument in enumerate(function.body.args):
        label = argument.name_hint or f"arg{at}"
        stage = Stage(schedule, label, (), (), (), array=array_of(argument), where=function.where)
        schedule.arguments.append(stage)
    return schedule


def load(function: FuncOp, target: Target) -> Schedule:
    schedule = begin(function, target)
    schedule.author, schedule.resident = function.schedule, function.resident
    pairs = zip(function.body.args, schedule.arguments, strict=True)
    sources: dict[SSAValue, tuple[Stage, int]] = {value: (stage, 0) for value, stage in pairs}
    for op in ops_in(function.body):
        if isinstance(op, Transform):
            schedule.axes.add(op)
        elif isinstance(op, MailboxOp):
            sources[op.result] = schedule.add_mailbox(array_of(op.result)), 0
        elif isinstance(op, StageOp):
            fields = {name: getattr(op, field) for field, name in _FIELDS.items()}
            stage = Stage(schedule, **fields, where=op.where)
            flaw = flaw_in_loops(stage)
            op.check(not flaw, flaw)
            is_local = stage.memory == "local" or not stage.reducers
            op.check(is_local, "a reduction is local; copy its result")
            stage.values, stage.writes = _load_body(op.body, sources)
            sources.update({result: (stage, part) for part, result in enumerate(op.results)})
            schedule.stages.append(stage)
    return schedule


def flaw_in_loops(stage: Stage) -> str:
    """Why the loops do not visit each point of the domain once with kept axes apart, or ""."""
    leaves, seen = set(stage.domain), set(stage.domain)
    steps = stage.schedule.axes.between(stage.domain, [axis for axis, _ in stage.loops])
    for step in steps:
        if not (leaves.issuperset(step.inputs) and seen.isdisjoint(step.outputs)):
            return "its loops do not derive from its domain"
        leaves = leaves.difference(step.inputs).union(step.outputs)
        seen.update(step.outputs)
    if leaves != {axis for axis, _ in stage.loops}:
        return "its loops do not cover its domain"
    if not seen.issuperset([*stage.keeps, *stage.guards]):
        return "names an axis that is not its own"
    kept = stage.kept_axes
    for step in steps:
        if not needs(step) <= seen:
            return "is shifted by an axis that is not its own"
        mixes = not kept.isdisjoint(step.inputs) and not needs(step) <= kept
        if mixes and not isinstance(step, MergeOp):
            return "mixes a kept axis with a reduced one"
    merged = {a for parts in stage.mixed_loops.values() for a in parts}
    used = {axis for step in steps if not kept.isdisjoint(step.outputs) for axis in step.inputs}
    if not kept <= leaves | merged | used:
        return "splits an axis of which only a part is reduced"
    return ""


def _load_body(
    body: Block, sources: dict[SSAValue, tuple[Stage, int]]
) -> tuple[list[Value], list[Value]]:
    nodes: dict[SSAValue, Value] = {}
    bound: dict[Var, Value] = {}
    yielded, writes = [], []
    for op in ops_in(body):
        used = {v for e in op.exprs() for v in e.vars} if bound else set()
        binds = [node for variable, node in bound.items() if variable in used]
        match op:
            case scalar.ConstantOp():
                nodes[op.result] = values.constant(op.value, dtype_of(op.result))
            case scalar.ApplyOp():
                nodes[op.result] = values.apply(op.op, *(nodes[arg] for arg in op.args))
            case scalar.CastOp():
                nodes[op.result] = values.cast(nodes[op.source], dtype_of(op.result))
            case scalar.IndexOp():
                nodes[op.result] = values.index(op.index, binds)
            case scalar.TestOp():
                nodes[op.result] = values.test(op.condition, binds)
            case scalar.BindOp():
                bound[op.var] = values.bind(nodes[op.value], op.var)
            case ReadOp():
                nodes[op.result] = values.read(*sources[op.source], op.index, op.mask, binds)
            case WriteOp():
                value, target = nodes[op.value], sources[op.target][0]
                writes.append(values.write(value, target, op.index, op.mask, binds, op.combine))
            case RescaleOp():
                nodes[op.result] = values.rescale(nodes[op.term], nodes[op.factor], op.axis)
            case LiveOp():
                term, first, end = nodes[op.term], nodes[op.first], nodes[op.end]
                nodes[op.result] = values.live(term, first, end, op.axis)
            case YieldOp():
                yielded = [nodes[value] for value in op.values]
    return yielded, writes


def store(
    schedule: Schedule, name: str, stages: Sequence[Stage], arguments: Sequence[Stage]
) -> FuncOp:
    """A function of some of the stages and arguments of `schedule`."""
    body = Block(arg_types=[stage.array.ir for stage in arguments if stage.array])
    sources: dict[Stage, Sequence[SSAValue]] = {}
    for argument, value in zip(arguments, body.args, strict=True):
        set_name(value, argument.label)
        sources[argument] = [value]
    used = {step for stage in stages for step in stage.transforms}
    steps = [step for step in dict.fromkeys(schedule.axes.made_by.values()) if step in used]
    derived = {axis for step in steps for axis in step.outputs}
    roots = dict.fromkeys(axis for stage in stages for axis in stage.domain if axis not in derived)
    body.add_ops([*map(AxisOp, roots), *(step.clone() for step in steps)])
    for mailbox, array in mailboxes(stages).items():
        body.add_op(declared := MailboxOp(type=array.ir))
        set_name(declared.result, mailbox.label)
        sources[mailbox] = declared.results
    for stage in stages:
        fields: dict[str, Any] = {field: getattr(stage, name) for field, name in _FIELDS.items()}
        op = StageOp(**fields, body=_store_body(stage, sources))
        place(op, stage.where)
        for result in op.results:
            set_name(result, stage.label)
        sources[stage] = op.results
        body.add_op(op)
    return FuncOp(name, body, schedule=schedule.author, resident=schedule.resident)


def mailboxes(stages: Sequence[Stage]) -> dict[Stage, Array]:
    used = (access.stage for stage in stages for access in (*stage.reads, *stage.writes))
    return {stage: stage.array for stage in used if stage.is_mailbox and stage.array}


def place(op: Op, where: str) -> None:
    """Gives `op` the location `file:line`, if there is one."""
    if where:
        file, _, line = where.rpartition(":")
        op.location = location(file, int(line))


def replace_function(old: Function, new: Sequence[Function]) -> None:
    block = old.parent
    assert block is not None
    for function in new:
        function.location = old.location
    block.insert_ops_before(new, old)
    block.erase_op(old, safe_erase=False)


def save(function: Function, schedule: Schedule) -> None:
    """Replaces `function` by all of `schedule`."""
    new = store(schedule, function.sym_name, schedule.stages, schedule.arguments)
    replace_function(function, [new])


def scalar_op(node: Value, args: Sequence[SSAValue]) -> Op:
    """The op for a node that is neither a read nor a write."""
    match node.op:
        case "constant":
            return scalar.ConstantOp(node.detail, type=node.dtype.ir)
        case "apply":
            return scalar.ApplyOp(node.detail, args)
        case "cast":
            return scalar.CastOp(args[0], type=node.dtype.ir)
        case "index":
            return scalar.IndexOp(node.index[0])
        case "test":
            return scalar.TestOp(node.mask)
    return scalar.BindOp(args[0], node.detail)


def _store_body(stage: Stage, sources: dict[Stage, Sequence[SSAValue]]) -> list[Op]:
    ops: dict[Value, Op] = {}
    for node in values.postorder([*stage.values, *stage.writes]):
        args = [ops[arg].result for arg in node.args if arg.op != "bind"]
        if node.op == "read":
            ops[node] = ReadOp(sources[node.stage][node.detail], node.index, node.mask)
        elif node.op == "write":
            ops[node] = WriteOp(args[0], sources[node.stage][0], node.index, node.mask, node.detail)
        elif node.op in ("rescale", "live"):
            kind = LiveOp if node.op == "live" else RescaleOp
            ops[node] = kind(args[0], node.detail, *args[1:])
        else:
            ops[node] = scalar_op(node, args)
    last = [YieldOp([ops[node].result for node in stage.values])] if stage.values else []
    return [*ops.values(), *last]
