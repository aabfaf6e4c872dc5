"""Runs a NumPy function on stand-ins for its arguments, which record a tensor-level program."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue

from fuser.dialects.index import Expr
from fuser.dialects.types import Array
from fuser.tracing.promotion import as_tracer, is_array
from fuser.tracing.session import Describe, Session, refusal
from fuser.tracing.size import Size, size_of
from fuser.tracing.storage import Storage
from fuser.tracing.tracer import Tracer
from fuser.tracing.tree import leaves, map_leaves


@dataclass(frozen=True)
class Spec:
    """Stands for an array or a run-time scalar. A symbol's hint is its value in this call.

    A `weak` one is a Python number: it takes the dtype of the array that it meets. `same_as` is the
    position, among the specs, of an earlier one that is the very same array. `number` is a scalar's
    value in this call, which the function gets if it needs a Python number, as a branch does.
    """

    array: Array
    weak: bool = False
    same_as: int | None = None
    number: Any = None


@dataclass(frozen=True)
class _Slot:
    """Where a returned array is found: among the specs' arguments, or the program's results."""

    is_argument: bool
    position: int


@dataclass(frozen=True)
class Traced:
    """A program whose arguments are those of the specs, depth first, and then `constants`.

    `constants` are the arrays that the function closed over or made with NumPy. The program stands
    for the function only in calls where all `conditions` on the symbols hold, and the scalars at
    the positions `pinned` have the same value. It updates the arguments at the positions `written`.
    """

    module: ModuleOp
    constants: tuple[Any, ...]
    conditions: tuple[Expr, ...]
    pinned: tuple[int, ...]
    written: tuple[int, ...]
    structure: Any

    def rebuild(self, results: Sequence[Any], arguments: Sequence[Any]) -> Any:
        """What the function returns, given the program's results and arguments."""

        def fill(leaf: Any) -> Any:
            if isinstance(leaf, _Slot):
                return (arguments if leaf.is_argument else results)[leaf.position]
            return leaf

        return map_leaves(fill, self.structure)


def trace(
    fn: Callable[..., Any],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    describe: Describe | None = None,
) -> Traced:
    """Traces `fn(*args, **kwargs)`.

    In the nests of tuples, lists and dicts that are passed, a `Spec` becomes an argument of the
    program, an index expression a symbolic integer, and any other leaf stays as it is. `describe`
    gives the type of a closed-over array that is not NumPy's.
    """
    with Session(describe) as session:
        inputs: list[Tracer] = []
        pinned: dict[int, Any] = {}

        def enter(leaf: Any, name: str | None) -> Any:
            if not isinstance(leaf, Spec):
                return size_of(leaf) if isinstance(leaf, Expr) else leaf
            argument = session.builder.argument(leaf.array, name)
            fresh = Tracer(Storage(argument, leaf.array.strides))
            fresh.is_scalar, fresh.weak = leaf.array.memory == "value", leaf.weak
            if leaf.number is not None:
                fresh.pin = functools.partial(pinned.setdefault, len(inputs), leaf.number)
            inputs.append(fresh if leaf.same_as is None else inputs[leaf.same_as])
            return inputs[-1]

        def enter_all(tree: Any, name: str | None) -> Any:
            return map_leaves(lambda leaf: enter(leaf, name), tree)

        names = _parameter_names(fn)
        args = [enter_all(arg, names.get(i)) for i, arg in enumerate(args)]
        kwargs = {name: enter_all(arg, name) for name, arg in (kwargs or {}).items()}
        given = leaves((args, kwargs))
        returned = fn(*args, **kwargs)
        if list(map(id, leaves((args, kwargs)))) != list(map(id, given)):
            raise refusal(
                "the function changes a list or a dict that it was given; update the arrays in "
                "it, as in `state[key][...] = value`, or return the new values"
            )

        slots = {id(x): _Slot(True, i) for i, x in enumerate(inputs)}
        results: list[SSAValue] = []

        def leave(leaf: Any) -> Any:
            if isinstance(leaf, Size):
                return int(leaf)
            if id(leaf) not in slots and is_array(leaf):
                slots[id(leaf)] = _Slot(False, len(results))
                results.append(as_tracer(leaf).value)
            return slots.get(id(leaf), leaf)

        with session.operation():
            structure = map_leaves(leave, returned)
            storages = [x.place.storage for x in inputs]
            written = tuple(i for i, storage in enumerate(storages) if storage.written)
            for storage in dict.fromkeys(storages):
                storage.write_back()
        module = session.builder.finish(getattr(fn, "__name__", "main").strip("<>"), results)
    facts = tuple(session.conditions), tuple(sorted(pinned))
    return Traced(module, tuple(session.constants), *facts, written, structure)


def _parameter_names(fn: Callable[..., Any]) -> dict[int, str]:
    try:
        return dict(enumerate(inspect.signature(fn).parameters))
    except ValueError:  # Some of NumPy's own functions have no signature.
        return {}
