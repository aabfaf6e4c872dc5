"""What a function reads besides its arguments' arrays and numbers, which a trace freezes.

Its bytecode, and that of the user's functions which it names, is searched for globals, closed-over
variables and attributes such as `self.factor`. A call warns if one of them has changed since the
trace. A trace that draws random numbers on the host warns at once.
"""

from __future__ import annotations

import contextlib
import dis
import functools
import inspect
import operator
import random
import sys
import sysconfig
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fuser.dialects.errors import ArgumentError
from fuser.runtime.libraries import library_of, view_of

Getter = Callable[[], Any]

_PLAIN = (bool, int, float, complex, str, np.generic, np.dtype, types.NoneType)
_INSTALLED = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
_MOST_ITEMS = 32
"""Of a longer list or dict, only so many items are watched."""
_MOST_ELEMENTS = 256
"""Of a larger NumPy array, only so many evenly spaced elements are watched."""


@dataclass(frozen=True)
class Read:
    """`get` gives what `name` is now. It was `value` when the function was traced."""

    name: str
    where: str
    get: Getter
    value: Any

    def has_changed(self) -> bool:
        try:
            now = self.get()
        except Exception:  # It is the user's code that is read, and that may raise anything.
            return True
        if now is self.value:
            return False
        if isinstance(self.value, np.ndarray):
            return not (isinstance(now, np.ndarray) and np.array_equal(now, self.value))
        return not isinstance(self.value, (*_PLAIN, bytes)) or repr(now) != repr(self.value)


class Surroundings:
    """Make it just before a trace, and call `settle` just after."""

    def __init__(self, fn: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        self.reads: list[Read] = []
        self.draws_at: str | None = None
        """The line that drew random numbers: "" if it is unknown, and None if no line did."""
        self._generators: dict[str, list[Any]] = {}
        self._mentions_random = ""
        self._seen: set[tuple[types.CodeType, int]] = set()
        self._visit(fn, args, kwargs)
        self._states = self._random_states()

    def settle(self, borrowed: Sequence[Any]) -> None:
        """Forgets what the function itself changed, and looks whether a generator has advanced.

        The program reads the `borrowed` arrays in place, so it does see updates of those.
        """
        own = {read.name.partition("[")[0] for read in self.reads if read.has_changed()}
        self.reads = [read for read in self.reads if read.name.partition("[")[0] not in own]
        self.reads += [update for read in self.reads for update in _updates(read, borrowed)]
        for line, state in self._random_states().items():
            if state != self._states[line]:
                self.draws_at = line or self._mentions_random

    def changed(self) -> Read | None:
        """A read that no longer gives what was traced. It runs in every call."""
        for read in self.reads:
            try:
                now = read.get()
            except Exception:
                return read
            same = now is read.value or (type(now) is bytes and now == read.value)
            if not same and read.has_changed():
                return read
        return None

    def _random_states(self) -> dict[str, Any]:
        """Each generator's state, by the line that names it. The global ones are under no line."""
        states: dict[str, Any] = {
            line: [*map(_state, named)] for line, named in self._generators.items()
        }
        shared = [random, np.random]
        if "torch" in sys.modules:
            shared.append(sys.modules["torch"].default_generator)
        return states | {"": list(map(_state, shared))}

    def _visit(self, fn: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] = {}) -> None:
        """Looks at what a call of `fn` with at least these arguments would run."""
        if isinstance(fn, functools.partial):
            return self._visit(fn.func, [*fn.args, *args], {**fn.keywords, **kwargs})
        if isinstance(fn, types.MethodType):
            return self._visit(fn.__func__, [fn.__self__, *args], kwargs)
        if inner := inspect.getattr_static(fn, "__wrapped__", None):
            self._visit(inner, args, kwargs)
        if not isinstance(fn, types.FunctionType):
            for name in () if isinstance(fn, type) else ("__call__", "forward"):
                if isinstance(method := getattr(type(fn), name, None), types.FunctionType):
                    self._visit(method, [fn, *args], kwargs)
            return None
        code, key = fn.__code__, (fn.__code__, id(args[0] if args else fn))
        if key in self._seen or _is_library(fn.__module__, code.co_filename):
            return None
        self._seen.add(key)
        given = dict(zip(code.co_varnames[: code.co_argcount], args, strict=False)) | dict(kwargs)
        names: dict[str, Getter] = {
            name: functools.partial(operator.getitem, [value], 0)
            for name, value in given.items()
            if not _is_data(value) and not isinstance(value, tuple | list | dict)
        }
        for name, cell in zip(code.co_freevars, fn.__closure__ or (), strict=True):
            names[name] = functools.partial(getattr, cell, "cell_contents")
        return self._scan(code, names, fn.__globals__)

    def _scan(
        self, code: types.CodeType, names: Mapping[str, Getter], scope: Mapping[str, Any]
    ) -> None:
        """Follows each load of a global, or of one of the local `names`, in this bytecode."""
        instructions = list(dis.get_instructions(code))
        for at, instruction in enumerate(instructions):
            name = instruction.argval
            if isinstance(name, types.CodeType):
                self._scan(name, {n: names[n] for n in name.co_freevars if n in names}, scope)
            name = name[-1] if "LOAD_FAST" in instruction.opname and type(name) is tuple else name
            if instruction.opname == "LOAD_GLOBAL" and name in scope:
                get: Getter = functools.partial(scope.__getitem__, name)
            elif instruction.opname.startswith(("LOAD_FAST", "LOAD_DEREF")) and name in names:
                get = names[name]
            else:
                continue
            line = instruction.positions and instruction.positions.lineno
            self._follow(
                name, get, instructions[at + 1 : at + 17], f"{code.co_filename}:{line or 1}"
            )

    def _follow(self, name: str, get: Getter, later: list[dis.Instruction], where: str) -> None:
        """Goes down the attributes and constant subscripts that the `later` instructions read."""
        try:
            value = get()
        except ValueError:  # A cell that is still empty.
            return
        in_library = False
        while later and not _is_data(value):
            if _is_generator(value):
                self._generators.setdefault(where, []).append(value)
            if isinstance(value, types.ModuleType):
                in_library = _is_library(value.__name__, getattr(value, "__file__", None))
            key, kind = later[0].argval, later[0].opname
            step: Callable[[Any], Any]
            if kind in ("LOAD_ATTR", "LOAD_METHOD"):
                if isinstance(held := inspect.getattr_static(value, key, None), property):
                    return self._visit(held.fget, [value])
                name, step, later = f"{name}.{key}", operator.attrgetter(key), later[1:]
            elif _is_subscript(later) and type(value) in (dict, list, tuple):
                name, step, later = f"{name}[{key!r}]", operator.itemgetter(key), later[2:]
            else:
                break
            try:
                get, value = _then(get, step), step(value)
            except (AttributeError, LookupError, TypeError):
                return None
        if "rand" in name and callable(value):
            self._mentions_random = self._mentions_random or where
        if _is_seeded_by_the_system(value, later):
            self.draws_at = where
        if callable(value):
            self._visit(value)
        elif not in_library:
            self.reads += _reads(name, where, get, value)
        return None


def _reads(name: str, where: str, get: Getter, value: Any) -> Iterator[Read]:
    if _is_data(value):
        yield Read(name, where, get, value)
    if isinstance(value, np.ndarray):
        sample = _sampler(value)
        yield Read(name, where, sample, sample())
    if type(value) in (dict, list, tuple):
        keys = list(value)[:_MOST_ITEMS] if type(value) is dict else range(len(value))[:_MOST_ITEMS]
        if items := [key for key in keys if _is_data(value[key])]:
            yield Read(name, where, _then(get, len), len(value))
        for key in items:
            item = _then(get, operator.itemgetter(key))
            yield from _reads(f"{name}[{key!r}]", where, item, value[key])


def _updates(read: Read, borrowed: Sequence[Any]) -> Iterator[Read]:
    """Watches an array that only its own library has computed with, as in `x * (weights + 1)`."""
    array, library = read.value, library_of(read.value)
    if library is None or library.version(array) is None:
        return
    with contextlib.suppress(ArgumentError):  # An array that has no view cannot be borrowed.
        if any(view_of(array).shares_elements(view_of(other)) for other in borrowed):
            return
    version = functools.partial(library.version, array)
    yield Read(read.name, read.where, version, version())


def _sampler(array: Any) -> Getter:
    """Gives the bytes of some evenly spaced elements. Only a dense array has a flat view."""
    step = max(array.size // _MOST_ELEMENTS, 1)
    if array.flags.forc:
        return array.ravel("K")[::step].tobytes  # type: ignore[no-any-return]
    return lambda: array.flat[::step].tobytes()


def _then(get: Getter, step: Callable[[Any], Any]) -> Getter:
    return lambda: step(get())


def _is_data(value: Any) -> bool:
    return isinstance(value, _PLAIN) or library_of(value) is not None


def _is_library(module: str | None, file: str | None) -> bool:
    ours = (module or "").partition(".")[0] == "fuser"
    return ours or file is None or file.startswith((*_INSTALLED, "<frozen"))


def _is_subscript(later: Sequence[dis.Instruction]) -> bool:
    loads = later[0].opname in ("LOAD_CONST", "LOAD_SMALL_INT") and len(later) > 1
    return loads and (later[1].opname == "BINARY_SUBSCR" or later[1].argrepr == "[]")


def _is_generator(value: Any) -> bool:
    return type(value) in (np.random.Generator, np.random.RandomState, random.Random)


def _is_seeded_by_the_system(value: Any, later: Sequence[dis.Instruction]) -> bool:
    """Whether `value` makes a generator, and is called with no seed."""
    if not any(value is x for x in (np.random.default_rng, np.random.RandomState, random.Random)):
        return False
    call = next((x for x in later if x.opname not in ("PUSH_NULL", "PRECALL")), None)
    return call is not None and call.opname == "CALL" and call.arg == 0


def _state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return repr(generator.bit_generator.state)
    if hasattr(generator, "getstate"):
        return generator.getstate()
    state = generator.get_state()
    return (state[1].tobytes(), *state[2:]) if isinstance(state, tuple) else state.numpy().tobytes()
