"""A jitted function, and the way from a call to a compiled program.

A call makes a *key* of its arguments' types, shapes and strides, and looks up a ready launch. On a
miss it finds its *family*: the calls that have the same dtypes, ranks and constants. A family has
*variants*, each traced and compiled under some facts about sizes. The first variant whose facts
hold is bound to the key, and if there is none, a new one is compiled.
"""

from __future__ import annotations

import collections
import contextlib
import copy
import functools
import logging
import threading
import types
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, overload

from fuser.backend_cuda import driver
from fuser.dialects.errors import ArgumentError, warn
from fuser.jitting.arguments import KEYS, NO_GRADIENT, Arguments, as_parts, key_of
from fuser.jitting.facts import History
from fuser.jitting.launches import UNKNOWN, Choice, Launch, checked, launch_of
from fuser.jitting.surroundings import Surroundings
from fuser.jitting.variant import Variant, specialize
from fuser.pipelines.pipeline import Pipeline
from fuser.runtime.compile import compile_module, find_device
from fuser.runtime.libraries import Recognizer, Staged, library_of, view_of
from fuser.runtime.memo import Memo
from fuser.runtime.program import MAX_KEYS, Program
from fuser.tracing.session import ACTIVE, where

if TYPE_CHECKING:
    from fuser.backend_sim import Simulator
    from fuser.jitting.explanation import Explanation
    from fuser.jitting.lowered import Lowered

MAX_VARIANTS = 256
"""How many families of arguments a function remembers, and how many variants of each."""
_Ready = tuple[Recognizer | None, Launch]
_NOTHING: _Ready = None, lambda values: UNKNOWN
_DRAWN = (
    "random numbers were drawn while the function was traced, and every call will reuse them; "
    "draw them with fuser.ops.uniform or fuser.ops.normal, or pass them as an argument"
)
_FROZEN = (
    "`{}` has changed since the function was traced, and the old value is still used; "
    "pass it as an argument"
)


@dataclass(frozen=True)
class _Compiled:
    variant: Variant
    program: Program
    checker: Program | None
    constants: Sequence[Any]
    surroundings: Surroundings


@dataclass(frozen=True)
class _Family:
    history: History
    compiled: collections.deque[_Compiled] = field(
        default_factory=lambda: collections.deque(maxlen=MAX_VARIANTS)
    )

    def find(self, call: Arguments) -> _Compiled | None:
        """The oldest variant that fits, since it has the most facts."""
        return next((c for c in self.compiled if c.variant.match(call) is not None), None)


class Jitted:
    """What `fuser.jit` returns. `compilations` counts the variants that its calls have needed."""

    def __init__(
        self,
        fn: Callable[..., Any],
        dynamic: bool | None,
        device: Any,
        pipeline: Pipeline | None,
        autotune: bool,
        check_indices: bool | None,
    ) -> None:
        functools.update_wrapper(self, fn, updated=())
        self.compilations = 0
        self._fn, self._dynamic, self._device = fn, dynamic, device
        self._pipeline, self._autotune, self._check_indices = pipeline, autotune, check_indices
        self._warned: set[str] = set()
        self._launches: Memo[_Ready] = Memo(MAX_KEYS)
        self._latest = _NOTHING
        self._families: Memo[_Family] = Memo(MAX_VARIANTS)
        self._lock = threading.RLock()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        recognizes, launch = self._latest
        if kwargs or not (recognizes and recognizes(args)):
            try:
                key = [KEYS[type(arg)](arg) for arg in args]
                ready = self._launches[(*key, key_of(kwargs), ...) if kwargs else tuple(key)]
            except Exception:  # The key is new; or an argument has none, and will be refused.
                ready = _NOTHING
            self._latest, launch = ready, ready[1]
        result = launch((*args, *kwargs.values()) if kwargs else args)
        return self._first_call(args, kwargs) if result is UNKNOWN else result

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> str:
        """Like any function, it is pickled by its name, and is its own copy."""
        return getattr(self._fn, "__qualname__", repr(self._fn))

    def lower(self, /, *args: Any, **kwargs: Any) -> Lowered:
        """The IR, the CUDA and the kernels that a call with these arguments runs. Needs no GPU."""
        from fuser.jitting.lowered import Lowered

        with self._lock, _at_the_callers_line():
            call = Arguments(args, kwargs)
            family = self._family(call)
            found, history = family.find(call), copy.deepcopy(family.history)
            variant = found.variant if found else self._specialize(call, history)
            missing = (self._device is None or _is_cuda(self._device)) and driver.obstacle()
            device = find_device("sim") if missing else self._place(call)
            return Lowered(variant, call, device, self._pipeline, self._autotune)

    def explain(self, /, *args: Any, **kwargs: Any) -> Explanation:
        """Describes each kernel. With a GPU it times them too, on buffers of its own."""
        from fuser.jitting.explanation import explain

        return explain(self.lower(*args, **kwargs))

    def check(self, /, *args: Any, **kwargs: Any) -> None:
        """Raises unless the sanitizer finds nothing and the results are close to float64's.

        It works on copies, so the arguments stay as they are.
        """
        from fuser.jitting.checking import check

        check(self.lower(*args, **kwargs))

    def _first_call(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """For a call that has no launch ready: finds or compiles a variant, and keeps a launch."""
        if ACTIVE.get() is not None:  # The caller is being traced, and this becomes part of it.
            return self._fn(*args, **kwargs)
        if real := as_parts((args, kwargs)):
            return self(*real[0], **real[1])
        with self._lock, _at_the_callers_line():
            call = Arguments(args, kwargs)
            family = self._families.put(call.family, self._family(call))
            compiled = family.find(call) or self._compile(call, family)
            variant, symbols = compiled.variant, compiled.variant.match(call) or {}
            entry = launch = self._bind(compiled, call, symbols)
            key = (*map(key_of, args), *([key_of(kwargs), ...] if kwargs else []))
            if Choice.is_needed(variant, call):
                _, known = self._launches.get(key, _NOTHING)
                entry = choice = known if isinstance(known, Choice) else Choice(call)
                choice.add(variant, call, symbols, launch)
            library = library_of(args[0]) if args and not kwargs else None
            recognizes = library.recognizer(args) if library else None
            self._latest = self._launches.put(key, (recognizes, entry))
        return launch(call.leaves)

    def _bind(self, compiled: _Compiled, call: Arguments, symbols: dict[str, int]) -> Launch:
        """The launch for all calls with the key of this one."""
        variant, program, constants = compiled.variant, compiled.program, compiled.constants
        arguments = [*variant.operands(call), *constants, *variant.passed(call, symbols)]
        if any((library := library_of(x)) and library.is_differentiated(x) for x in arguments):
            self._warn("gradient", NO_GRADIENT, where())
        run = program.bind(*arguments, symbols=symbols)
        if compiled.checker is not None:
            check = compiled.checker.bind(*arguments, symbols=symbols)
            run = checked(run, check, variant.traced.checked)
        launch = launch_of(variant, run, len(program.plan.results), constants, call, symbols)
        if not compiled.surroundings.reads:
            return launch
        surroundings = compiled.surroundings

        def watch_and_launch(values: Sequence[Any]) -> Any:
            if (read := surroundings.changed()) is not None:
                surroundings.reads = [x for x in surroundings.reads if not x.has_changed()]
                self._warn(read.name, _FROZEN.format(read.name), read.where)
            return launch(values)

        return watch_and_launch

    def _warn(self, subject: str, message: str, line: str) -> None:
        """Each function warns of each subject once."""
        if subject not in self._warned:
            self._warned.add(subject)
            warn(message, line)

    def _family(self, call: Arguments) -> _Family:
        return self._families.get(call.family) or _Family(History(self._dynamic))

    def _specialize(self, call: Arguments, history: History) -> Variant:
        by_hand = self._pipeline is not None and "manual-schedule" in self._pipeline.names
        checks = self._check_indices
        return specialize(self._fn, call, history, check_indices=checks, by_hand=by_hand)

    def _compile(self, call: Arguments, family: _Family) -> _Compiled:
        surroundings = Surroundings(self._fn, *call.replaced({}))
        variant = self._specialize(call, family.history)
        surroundings.settle([array for array, _ in variant.borrowed])
        if surroundings.draws_at is not None:
            self._warn("random", _DRAWN, surroundings.draws_at or where())
        device, constants = self._place(call), variant.traced.constants
        views = [view_of(constant) for constant in constants]
        if isinstance(device, driver.Device) and (
            call.gpu is not None or any(view.device is not None for view in views)
        ):
            constants = tuple(
                Staged.upload(view, device) if view.device is None else constant
                for constant, view in zip(constants, views, strict=True)
            )
        module = variant.traced.module
        program = compile_module(module, device, self._pipeline, autotune=self._autotune)
        checks = variant.traced.checker
        checker = None if checks is None else compile_module(checks, device)
        family.compiled.append(_Compiled(variant, program, checker, constants, surroundings))
        self.compilations += 1
        return family.compiled[-1]

    def _place(self, call: Arguments) -> driver.Device | Simulator:
        """The device that was asked for; or else where the arrays are, any GPU, the simulator."""
        if call.gpu is not None and str(self._device) in ("None", "cuda"):
            return driver.device(call.gpu)
        if self._device is None and not driver.device_count():
            _say_that_the_simulator_runs(driver.obstacle())
            return find_device("sim")
        device = find_device("cuda" if self._device is None else self._device)
        if isinstance(device, driver.Device) and call.gpu not in (None, device.index):
            raise ArgumentError(f"the function is for {device}; its arrays are on cuda:{call.gpu}")
        return device


# While `torch.compile` traces a caller, Dynamo runs these two in place of the methods.


def _get_in_dynamo(self: Jitted, instance: object, owner: type | None = None) -> Any:
    return self if instance is None else functools.partial(_call_in_dynamo, self, instance)


def _call_in_dynamo(self: Jitted, /, *args: Any, **kwargs: Any) -> Any:
    from fuser.jitting import dynamo  # It imports PyTorch.

    return dynamo.call(self, args, kwargs)


Jitted.__call__._torchdynamo_inline = _call_in_dynamo  # type: ignore[attr-defined]
Jitted.__get__._torchdynamo_inline = _get_in_dynamo  # type: ignore[attr-defined]


def _is_cuda(device: Any) -> bool:
    return isinstance(device, int) or str(device).startswith("cuda")


@functools.cache
def _say_that_the_simulator_runs(reason: str) -> None:
    notice = f"fuser: {reason}, so kernels run in its simulator: it is slow, and checks them"
    logging.getLogger("fuser").warning(notice)


@contextlib.contextmanager
def _at_the_callers_line() -> Iterator[None]:
    """Gives an `ArgumentError` that names no line the line of the user's call."""
    try:
        yield
    except ArgumentError as error:
        raise ArgumentError(error.message, error.where or where()) from None


@overload
def jit(
    fn: Callable[..., Any],
    *,
    schedule: Any = None,
    dynamic: bool | None = None,
    device: Any = None,
    pipeline: Pipeline | None = None,
    autotune: bool = False,
    check_indices: bool | None = None,
    tf32: bool = False,
) -> Jitted: ...


@overload
def jit(
    *,
    schedule: Any = None,
    dynamic: bool | None = None,
    device: Any = None,
    pipeline: Pipeline | None = None,
    autotune: bool = False,
    check_indices: bool | None = None,
    tf32: bool = False,
) -> Callable[[Callable[..., Any]], Jitted]: ...


def jit(
    fn: Callable[..., Any] | None = None,
    *,
    schedule: Any = None,
    dynamic: bool | None = None,
    device: Any = None,
    pipeline: Pipeline | None = None,
    autotune: bool = False,
    check_indices: bool | None = None,
    tf32: bool = False,
) -> Jitted | Callable[[Callable[..., Any]], Jitted]:
    """Compiles a NumPy function into fused kernels, when it is called. It works as a decorator.

    `schedule` is a function of a `fuser.Schedule`, or a `fuser.MatmulSchedule`. With `dynamic`,
    sizes are symbolic from the first call on; with `dynamic=False`, never. `device` is "cuda",
    "cuda:N", "sim" or a `fuser.Simulator`. `autotune` times a few schedules and keeps the best.
    With `check_indices`, a call waits for the device, and raises if an index is out of range.
    By default only the values of `np.bincount` are checked so, and with False nothing is.
    With `tf32`, float32 matmuls may run on the tensor cores, which read 10 bits of each fraction.
    """
    with _at_the_callers_line():
        if fn is not None and not callable(fn):
            raise ArgumentError(f"jit takes a function, not {fn!r}")
        if schedule is not None and not callable(schedule):
            raise ArgumentError(f"a schedule is a function of a fuser.Schedule, not {schedule!r}")
        if isinstance(schedule, type):
            raise ArgumentError(f"a schedule is an instance; write {schedule.__name__}()")
        if dynamic not in (None, True, False):
            raise ArgumentError(f"dynamic is True, False or None, not {dynamic!r}")
        if pipeline is not None and not isinstance(pipeline, Pipeline):
            raise ArgumentError(f"a pipeline is a fuser.Pipeline, not {pipeline!r}")
        if device is not None and not _is_cuda(device):
            device = find_device(device)
        if tf32 and schedule is not None:
            raise ArgumentError("tf32 is for automatic schedules; write MatmulSchedule(tf32=True)")
        if tf32:
            pipeline = (pipeline or Pipeline.default()).with_tf32()
        if schedule is not None:
            pipeline = (pipeline or Pipeline.default()).with_schedule(schedule)

    def decorate(fn: Callable[..., Any]) -> Jitted:
        return Jitted(fn, dynamic, device, pipeline, autotune, check_indices)

    return decorate if fn is None else decorate(fn)
