"""A printed kernel, and all that the host must know to launch it. None of it refers to IR."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from fuser.dialects.dtypes import DType
from fuser.dialects.errors import ScheduleError
from fuser.dialects.index import Expr, Var, evaluate
from fuser.dialects.kernel.control import Launch, Requirement
from fuser.dialects.target import MAX_GRID


@dataclass(frozen=True)
class TensorMap:
    """A `kernel.tensor_map` of the argument at position `argument`."""

    argument: int
    dtype: DType
    offset: Expr
    shape: tuple[Expr, ...]
    strides: tuple[Expr, ...]
    box: tuple[int, ...]
    swizzle: int
    back: Expr


@dataclass(frozen=True)
class Workspace:
    """Global memory that one launch has to itself."""

    bytes: Expr
    zeroed: bool


@dataclass(frozen=True)
class Source:
    """`text` is the function `name`, which calls `helpers`, and uses `shared` bytes.

    Its parameters are, in order: `maps`, the kernel's arguments, `workspaces` and `symbols`. Unless
    `streaming` is 0, it has rings of `cp.async`, and expects so many blocks on a multiprocessor.
    """

    name: str
    text: str
    helpers: tuple[str, ...]
    launch: Launch
    shared: int
    cooperative: bool
    streaming: int
    maps: tuple[TensorMap, ...]
    workspaces: tuple[Workspace, ...]
    symbols: tuple[Var, ...]
    requirements: tuple[Requirement, ...]

    @property
    def unit(self) -> str:
        """A whole file, for NVRTC."""
        return "\n\n".join((*self.helpers, self.text))

    def grid(self, symbols: Mapping[str, int]) -> tuple[int, int, int]:
        """CUDA's grid, in blocks. Raises ScheduleError if the kernel cannot run at these sizes."""
        for requirement in self.requirements:
            requirement.check(symbols)
        x, y, z = (max(int(evaluate(extent, symbols)), 0) for extent in self.launch.grid)
        grid = (x * self.launch.cluster, y, z)
        if all(grid) and any(size > most for size, most in zip(grid, MAX_GRID, strict=True)):
            raise ScheduleError(
                f"{self.name} needs a grid of {list(grid)} blocks; CUDA allows {list(MAX_GRID)}"
            )
        return grid
