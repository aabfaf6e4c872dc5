"""The arithmetic that a function does on Python numbers, recorded so that each call can repeat it.

Python computes it, on the host. So integers never overflow, a division by zero raises, and
`2 ** -n` is a float, in a later call just as in the first.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from fuser.dialects.index import Expr, evaluate


@dataclass(frozen=True)
class Argument:
    """A number that was passed in. `position` counts the arguments of the program."""

    position: int


@dataclass(frozen=True)
class Literal:
    """A constant. It compares by its text, which tells 1 from 1.0 and True, and 0.0 from -0.0."""

    value: Any = field(compare=False)
    text: str

    @staticmethod
    def of(value: Any) -> Literal:
        return Literal(value, spelling(value))


@dataclass(frozen=True)
class Call:
    """A call of a Python function. `operands` are the numbers of earlier steps."""

    function: Callable[..., Any]
    operands: tuple[int, ...]


Step = Argument | Literal | Call | Expr
Evaluation = Callable[[Sequence[Any]], tuple[Any, ...]]


def spelling(value: Any) -> str:
    """A number as text, which is equal only for numbers that no program can tell apart."""
    return hex(value) if type(value) is int else repr(value)


class Arithmetic:
    """Numbered steps, each done once.

    The trace holds only for calls in which each step of `pins` has the spelling that it had. The
    steps of `passed` are the last arguments of the program, and the function returns `returned`.
    """

    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.pins: dict[int, str] = {}
        self.passed: list[int] = []
        self.returned: list[int] = []
        self._numbers: dict[Step, int] = {}

    def add(self, step: Step) -> int:
        if step not in self._numbers:
            self._numbers[step] = len(self.steps)
            self.steps.append(step)
        return self._numbers[step]

    @property
    def computes(self) -> bool:
        """Whether a call has to run the steps, either for their results or to see if one raises."""
        return bool(self.passed or self.returned) or any(isinstance(s, Call) for s in self.steps)

    def holds(self, arguments: Sequence[Any], symbols: Mapping[str, int]) -> bool:
        """Whether a call with these arguments takes the path that was traced."""
        try:
            found = self._compile(range(len(self.steps)), list(self.pins), symbols)(arguments)
        except (ArithmeticError, TypeError, ValueError):
            return False
        return list(map(spelling, found)) == list(self.pins.values())

    def evaluation(self, symbols: Mapping[str, int]) -> Evaluation:
        """A function from the program's arguments to `passed`, followed by `returned`."""
        return self._compile(range(len(self.steps)), [*self.passed, *self.returned], symbols)

    def pinning(self, symbols: Mapping[str, int]) -> tuple[Hashable, Evaluation]:
        """A function from the program's arguments to those pinned steps that depend on them.

        It comes with a key that is equal for functions that compute the same.
        """
        varying: set[int] = set()
        for number, step in enumerate(self.steps):
            if isinstance(step, Argument) or not varying.isdisjoint(_operands(step)):
                varying.add(number)
        wanted = [number for number in self.pins if number in varying]
        needed = set(wanted)
        for number in reversed(range(len(self.steps))):
            needed.update(_operands(self.steps[number]) if number in needed else ())
        steps = [(number, self._at(number, symbols)) for number in sorted(needed)]
        return (*steps, *wanted), self._compile(sorted(needed), wanted, symbols)

    def _at(self, number: int, symbols: Mapping[str, int]) -> Argument | Literal | Call:
        step = self.steps[number]
        return Literal.of(int(evaluate(step, symbols))) if isinstance(step, Expr) else step

    def _compile(
        self, numbers: Sequence[int], results: Sequence[int], symbols: Mapping[str, int]
    ) -> Evaluation:
        """A Python function that does the steps `numbers`, and returns those of `results`.

        Its source holds only the numbers of steps. Literals and functions are its globals.
        """
        scope: dict[str, Any] = {}
        lines = ["def evaluate(arguments):"]
        for number in numbers:
            match self._at(number, symbols):
                case Argument(position):
                    lines.append(f"v{number} = arguments[{position}]")
                case Literal(value):
                    scope[f"v{number}"] = value
                case Call(function, operands):
                    scope[f"f{number}"] = function
                    lines.append(f"v{number} = f{number}({_listed(operands)})")
        lines.append(f"return ({_listed(results)})")
        exec(compile("\n    ".join(lines), "<fuser arithmetic>", "exec"), scope)
        evaluation: Evaluation = scope["evaluate"]
        return evaluation


def _operands(step: Step) -> tuple[int, ...]:
    return step.operands if isinstance(step, Call) else ()


def _listed(numbers: Sequence[int]) -> str:
    return "".join(f"v{number}, " for number in numbers)
