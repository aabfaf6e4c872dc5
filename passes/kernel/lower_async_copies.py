"""After `lower-async-copies`, nothing is `via cp.async`: it is that instruction, or is plain.

The instruction moves 4, 8 or 16 bytes from global to shared memory. A copy is committed after its
nest and waited for just before the first use of its buffer. Its mask, which says that the source is
in range, becomes the zero-fill operand. The branches around it, which say who owns it, remain.

    kernel.if tid.y == 0 {                          kernel.if tid.y == 0 {
      %v = kernel.load %x[i] if i < n                 kernel.cp_async 1 from %x[i] to %s[i] if i < n
      kernel.store %v to %s[i] via cp.async         }
    }                                               kernel.commit copy
    ...                                             ...
    %w = kernel.load %s[j]                          kernel.wait copy
                                                    %w = kernel.load %s[j]
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from fuser.dialects.kernel.control import ForOp, FuncOp
from fuser.dialects.kernel.memory import AsyncCopyOp, CopyOp, LoadOp, MemoryOp, StoreOp, alloc_of
from fuser.dialects.kernel.sync import CommitOp, WaitOp
from fuser.dialects.navigation import ancestor_in, ancestors, block_of, replace, users
from fuser.dialects.op import Op, ops_in, walk
from fuser.dialects.types import dtype_of
from fuser.passes.kernel.common.edits import memory_of

SIZES = (4, 8, 16)


@dataclass(frozen=True)
class LowerAsyncCopies(ModulePass):
    name = "lower-async-copies"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for func in walk(op, FuncOp):
            moves = [m for m in walk(func, MemoryOp) if isinstance(m, StoreOp | CopyOp)]
            moves = [move for move in moves if move.via == "cp.async"]
            copies = [copy for move in moves if (copy := _lower(move)) is not None]
            _await(copies, {*moves, *copies})


def _lower(move: StoreOp | CopyOp) -> AsyncCopyOp | None:
    move.via = ""
    if isinstance(move, CopyOp):
        load: Op = move
        fields = (move.source, move.source_index, move.target, move.target_index, move.width)
        mask = move.mask
    elif isinstance(move.value.owner, LoadOp):
        load = move.value.owner
        fields, mask = (load.buffer, load.index, move.buffer, move.index, 1), load.mask
    else:
        return None
    source, _, target, _, width = fields
    if (memory_of(source), memory_of(target)) != ("global", "shared"):
        return None
    if width * dtype_of(target).size not in SIZES:
        return None
    copy = AsyncCopyOp(*fields, mask)
    copy.location = move.location
    replace(move, [copy])
    if load is not move and load.result.first_use is None:
        replace(load, [])
    return copy


def _await(copies: Collection[AsyncCopyOp], fills: Collection[Op]) -> None:
    """A wait leaves pending the groups that its own block has committed since the one it needs.

    A buffer with `stages` is waited for at once, until `pipeline-rings` moves its copies ahead.
    """
    commits: dict[Op, CommitOp] = {}
    needs: dict[Op, list[CommitOp]] = {}
    at_once: dict[Op, None] = {}
    for copy in copies:
        nest, use = _nest_and_use(copy, fills)
        alloc = alloc_of(copy.target)
        if use is None or (alloc is not None and alloc.stages > 1):
            at_once[nest] = None
        else:
            needs.setdefault(use, []).append(commits.setdefault(nest, CommitOp("copy")))
    for nest, commit in commits.items():
        block_of(nest).insert_op_after(commit, nest)
    for use, needed in needs.items():
        ops = ops_in(block_of(use))
        since = ops[max(map(ops.index, needed)) + 1 : ops.index(use)]
        pending = sum(op in commits.values() for op in since)
        block_of(use).insert_op_before(WaitOp("copy", pending), use)
    for nest in at_once:
        block_of(nest).insert_ops_after([CommitOp("copy"), WaitOp("copy")], nest)


def _nest_and_use(copy: AsyncCopyOp, fills: Collection[Op]) -> tuple[Op, Op | None]:
    """The statement that holds the copy, and the next one beside it that needs it done, if any."""
    uses = [op for op in users(copy.target) if op not in fills]
    others = [op for op in users(copy.source) if isinstance(op, MemoryOp)]
    uses += [op for op in others if copy.source in op.writes]
    nest: Op = copy
    for outer in ancestors(copy):
        block = block_of(nest)
        holders = {ancestor_in(block, use) for use in uses if block.is_ancestor(use)}
        ops = ops_in(block)
        if later := [op for op in ops[ops.index(nest) + 1 :] if op in holders]:
            return nest, later[0]
        if isinstance(outer, FuncOp) or (isinstance(outer, ForOp) and holders):
            break
        nest = outer
    return nest, None
