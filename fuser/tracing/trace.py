"""Runs a NumPy function on stand-ins for its arguments, which record a tensor-level program."""

from __future__ import annotations

import inspect
import itertools
import re
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue

from fuser.dialects.errors import TraceError
from fuser.dialects.index import Expr
from fuser.dialects.op import walk
from fuser.dialects.tensor.builder import Builder
from fuser.dialects.tensor.host import WriteOp, entry_point
from fuser.dialects.types import Array, array_of
from fuser.tracing.arithmetic import Argument, Arithmetic
from fuser.tracing.complexes import Complex, Parts, as_complex, from_parts
from fuser.tracing.fresh import replacing
from fuser.tracing.masked import Masked
from fuser.tracing.namespaces import watched
from fuser.tracing.numbers import Number, size_of
from fuser.tracing.promotion import as_tracer, is_array
from fuser.tracing.session import Check, Describe, Session, is_users, package_of, refusal, where
from fuser.tracing.stand_in import NOT_NUMPY, UNKNOWN, ValuesNeededError, is_complex, resolved
from fuser.tracing.storage import Storage
from fuser.tracing.tracer import Tracer
from fuser.tracing.tree import leaves, map_leaves

_OF_EMPTIED_ARRAYS = re.compile(r"arrays used as indices|dtype\('O'\)|not aligned")
"""What NumPy says when it is given one of the arrays that `fresh` has emptied."""
_OF_TORCH = re.compile(r"'int' object is not callable|argument '(keep)?dim'|interpret 'torch\.")
"""What `x.size(0)`, `x.sum(dim=0)` and `x.astype(torch.half)` raise."""
_OF_FLAT = "Error setting single item"
"""What it says when a tracer is assigned to an element of a real array's `.flat`."""


@dataclass(frozen=True)
class Spec:
    """Stands for an array or a run-time scalar. A symbol's hint is its value in this call.

    A `weak` one is a Python number: it takes the dtype of the array that it meets. `same_as` is the
    position, among the specs, of an earlier one that is the very same array. `number` is a scalar's
    value in this call. A weak one must have it.
    """

    array: Array
    weak: bool = False
    same_as: int | None = None
    number: Any = None


@dataclass(frozen=True)
class _Slot:
    """Where something returned is found: among "arguments", "results" or "numbers"."""

    kind: str
    position: int
    is_complex: bool = False


@dataclass(frozen=True)
class Traced:
    """A program whose arguments are those of the specs, `constants`, and then passed numbers.

    `constants` are the arrays that the function closed over or made with NumPy. The program stands
    for the function only in calls where all `conditions` on the symbols hold, and the `arithmetic`
    takes the same path. It updates the arguments at the positions `written`.

    `checker` takes the same arguments. It gives a bool for each of the `checked` uses of indices,
    which is true if one of those indices is out of range.
    """

    module: ModuleOp
    constants: tuple[Any, ...]
    conditions: tuple[Expr, ...]
    arithmetic: Arithmetic
    written: tuple[int, ...]
    structure: Any
    checker: ModuleOp | None = None
    checked: tuple[Check, ...] = ()

    def rebuild(
        self,
        results: Sequence[Any],
        arguments: Sequence[Any],
        numbers: Sequence[Any] = (),
        joined: Callable[[Any], Any] = Parts,
    ) -> Any:
        """What the function returns, given the program's results and the returned numbers.

        `joined` makes a complex array from a real one, whose last axis has the parts.
        """
        found = {"results": results, "arguments": arguments, "numbers": numbers}

        def find(x: Any) -> Any:
            if not isinstance(x, _Slot):
                return x
            return joined(found[x.kind][x.position]) if x.is_complex else found[x.kind][x.position]

        return map_leaves(find, self.structure)


def trace(
    fn: Callable[..., Any],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    describe: Describe | None = None,
    check_indices: bool | None = False,
    by_hand: bool = False,
) -> Traced:
    """Traces `fn(*args, **kwargs)`.

    In the nests of tuples, lists and dicts that are passed, a `Spec` becomes an argument of the
    program, an index expression a symbolic integer, and any other leaf stays as it is. `describe`
    gives the type of a closed-over array that is not NumPy's. A program that is scheduled `by_hand`
    must fit one kernel. If a tracer reaches code that needs real values, a copy of the function
    gets a second try: see `namespaces`.
    """
    try:
        return _try(fn, args, kwargs, Session(describe, check_indices, by_hand))
    except ValuesNeededError:
        if (second := watched(fn)) is fn:
            raise
    return _try(second, args, kwargs, Session(describe, check_indices, by_hand))


def _try(
    fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any] | None, session: Session
) -> Traced:
    """Traces once. Where a library reports a tracer in words of its own, this gives the cause."""
    try:
        return _trace(fn, args, kwargs, session)
    except (TraceError, ValueError, IndexError, TypeError) as error:
        if failed := _failed_call_of_scipy(error):
            raise failed from error
        if _OF_TORCH.search(str(error)):
            error.add_note("A jitted function is NumPy code, even if its arguments are PyTorch's.")
        if isinstance(error, TraceError):
            raise
        if isinstance(error.__cause__, ValuesNeededError):
            raise error.__cause__ from None
        is_emptied = session.has_emptied_arrays and _OF_EMPTIED_ARRAYS.search(str(error))
        if is_emptied or str(error).startswith(_OF_FLAT):
            *_, last = traceback.extract_tb(error.__traceback__)
            message = f"a constant array met one that holds traced values; {NOT_NUMPY}"
            raise ValuesNeededError(message, f"{last.filename}:{last.lineno}") from error
        raise


def _failed_call_of_scipy(error: Exception) -> TraceError | None:
    """The refusal by name, if the error came from a function of SciPy that was given a tracer."""
    for (caller, line), (frame, _) in itertools.pairwise(traceback.walk_tb(error.__traceback__)):
        held = leaves(list(frame.f_locals.values())) if package_of(frame) == "scipy" else []
        if any(isinstance(x, Tracer | Complex) for x in held):
            called_at = f"{caller.f_code.co_filename}:{line}" if is_users(caller) else where()
            return ValuesNeededError(f"SciPy's {frame.f_code.co_qualname} {UNKNOWN}", called_at)
    return None


def _trace(
    fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any] | None, session: Session
) -> Traced:
    with session:
        inputs: list[Number | Tracer] = []
        complexes: list[tuple[Complex, int]] = []

        def enter(leaf: Any, name: str | None) -> Any:
            if not isinstance(leaf, Spec):
                return size_of(leaf) if isinstance(leaf, Expr) else leaf
            fresh = _stand_in(leaf, len(inputs), session.builder.argument(leaf.array, name))
            inputs.append(fresh if leaf.same_as is None else inputs[leaf.same_as])
            return inputs[-1]

        def enter_all(tree: Any, name: str | None) -> Any:
            entered = map_leaves(lambda leaf: enter(leaf, name), tree)
            return map_leaves(join, entered, Parts)

        def join(leaf: Any) -> Any:
            if not isinstance(leaf, Parts):
                return leaf
            joined = from_parts(*leaf)
            position = next(i for i, x in enumerate(inputs) if x is leaf.array)
            complexes.append((joined, position))
            return joined

        names = _parameter_names(fn)
        args = [enter_all(arg, names.get(i)) for i, arg in enumerate(args)]
        kwargs = {name: enter_all(arg, name) for name, arg in (kwargs or {}).items()}
        given = leaves((args, kwargs))
        with replacing():
            returned = fn(*args, **kwargs)
        if list(map(id, leaves((args, kwargs)))) != list(map(id, given)):
            raise refusal(
                "the function changes a list or a dict that it was given; update the arrays in "
                "it, as in `state[key][...] = value`, or return the new values"
            )

        slots = {id(x): _Slot("arguments", i) for i, x in enumerate(inputs)}
        slots |= {id(z): _Slot("arguments", i, is_complex=True) for z, i in complexes}
        results: list[SSAValue] = []

        def leave(leaf: Any) -> Any:
            if id(leaf) in slots:
                return slots[id(leaf)]
            if isinstance(leaf, Number):
                if not leaf.is_live:
                    return leaf.value
                session.arithmetic.returned.append(leaf.position)
                return _Slot("numbers", len(session.arithmetic.returned) - 1)
            if isinstance(array := resolved(leaf), np.ndarray | Complex) and is_complex(array):
                results.append(as_complex(array).stacked().value)
                slots[id(leaf)] = _Slot("results", len(results) - 1, is_complex=True)
                return slots[id(leaf)]
            if isinstance(leaf, Masked):
                leaf.known()
            if is_array(leaf):
                slots[id(leaf)] = _Slot("results", len(results))
                results.append(as_tracer(leaf).value)
            elif _hides_arrays(leaf):
                raise refusal(
                    f"the function returns a {type(leaf).__name__}, whose arrays cannot be found; "
                    "return them in a tuple, a named tuple, a list or a dict"
                )
            return slots.get(id(leaf), leaf)

        with session.operation():
            structure = map_leaves(leave, returned)
            storages = {i: x.place.storage for i, x in enumerate(inputs) if isinstance(x, Tracer)}
            written = tuple(i for i, storage in storages.items() if storage.written)
            for storage in dict.fromkeys(storages.values()):
                storage.write_back()
            flags = _any_of_each(session.builder, [outside for outside, _ in session.checks])
        name = getattr(fn, "__name__", "main").strip("<>")
        module = session.builder.finish(name, [*results, *flags])
    checker = _split_off_last_result(module) if flags else None
    facts = tuple(session.conditions), session.arithmetic
    checks = tuple(check for _, check in session.checks)
    return Traced(module, tuple(session.constants), *facts, written, structure, checker, checks)


def _hides_arrays(x: Any) -> bool:
    """Whether an object would carry tracers out of the call, as a dataclass or a generator can."""
    held = leaves(resolved(dict(getattr(x, "__dict__", {}))))
    return isinstance(x, Iterator) or any(isinstance(y, Tracer | Complex) for y in held)


def _stand_in(spec: Spec, position: int, argument: SSAValue) -> Number | Tracer:
    """What the function is given for the program's argument at this position."""
    if spec.weak:
        return Number(Argument(position), spec.number, argument)
    tracer = Tracer(Storage(argument, spec.array.strides))
    tracer.is_scalar = spec.array.memory == "value"
    if spec.number is not None:
        tracer.pin = Number(Argument(position), spec.number).pin
    return tracer


def _any_of_each(b: Builder, masks: Sequence[SSAValue]) -> list[SSAValue]:
    """One vector that says of each mask whether it has a true element; nothing, for no masks."""
    flat = [b.reshape(mask, [array_of(mask).size]) for mask in masks]
    flags = [b.reshape(b.reduce("max", mask, [0])[0], [1]) for mask in flat]
    return [b.concat(flags, 0)] if flags else []


def _split_off_last_result(module: ModuleOp) -> ModuleOp:
    """Takes that result from `module`, and gives a program that computes it and updates nothing."""
    other = module.clone()
    for write in walk(other, WriteOp):
        write.detach()
        write.erase()
    for program, kept in ((module, slice(-1)), (other, slice(-1, None))):
        returned = entry_point(program).terminator
        returned.operands = returned.values[kept]
    return other


def _parameter_names(fn: Callable[..., Any]) -> dict[int, str]:
    try:
        return dict(enumerate(inspect.signature(fn).parameters))
    except ValueError:  # Some of NumPy's own functions have no signature.
        return {}
