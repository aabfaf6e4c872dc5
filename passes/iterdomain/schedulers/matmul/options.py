"""What a user can decide about a matmul's schedule."""

from __future__ import annotations

from dataclasses import dataclass

from fuser.dialects.errors import ScheduleError

_CHOICES = {
    "store": ("tma", "direct"),
    "cluster": ((1, 1), (2, 1), (1, 2)),
    "finish": ("serial", "launch"),
    "instruction": ("wgmma", "mma"),
}


@dataclass(frozen=True)
class MatmulOptions:
    """The fields of `MatmulSchedule`.

    tile      the M, N and K of a block's tile; N runs along the rows of the first output
    stages    how many tiles of the operands are in shared memory at once
    split_k   how many blocks share the K axis of each tile
    finish    how they add up: "serial", taking turns in one workspace, or in a second "launch"
    cluster   how many blocks along M and N share their loads: (1, 1), (2, 1) or (1, 2)
    store     "tma", through shared memory wherever TMA can address an output, or "direct"
    tf32      whether float32 operands may go to the tensor cores, which read 10 bits of a fraction

    `instruction` is "wgmma" or "mma"; only the first has clusters and stores by TMA. Only `split_k`
    and `finish` apply to a matmul that does not run on tensor cores.
    """

    tile: tuple[int, int, int] | None = None
    stages: int | None = None
    split_k: int | None = None
    store: str | None = None
    cluster: tuple[int, int] | None = None
    finish: str | None = None
    instruction: str | None = None
    tf32: bool = False

    def __post_init__(self) -> None:
        for name in ("tile", "cluster"):
            if isinstance(given := getattr(self, name), list):
                object.__setattr__(self, name, tuple(given))
        if self.tile is not None:
            sides = self.tile if isinstance(self.tile, tuple) else ()
            if len(sides) != 3 or not all(map(_is_count, sides)):
                self._refuse("tile", "three positive integers: M, N and K")
            if sides[0] % 64 or sides[1] % 16 or sides[2] % 16:
                self._refuse("tile", "multiples of 64, 16 and 16")
        for name in ("stages", "split_k"):
            if getattr(self, name) is not None and not _is_count(getattr(self, name)):
                self._refuse(name, "a positive integer")
        for name, choices in _CHOICES.items():
            if getattr(self, name) not in (None, *choices):
                self._refuse(name, f"one of {', '.join(map(repr, choices))}")

    def _refuse(self, name: str, rule: str) -> None:
        raise ScheduleError(f"MatmulSchedule: {name} must be {rule}, not {getattr(self, name)!r}")


def _is_count(value: object) -> bool:
    return type(value) is int and value > 0
