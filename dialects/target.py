"""The limits of the device that a module is compiled for."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Data
from xdsl.irdl import irdl_attr_definition
from xdsl.parser import AttrParser
from xdsl.printer import Printer

WARP = 32
WARPGROUP = 4 * WARP
MAX_THREADS = 1024
MAX_BLOCK = (1024, 1024, 64)
MAX_GRID = (2**31 - 1, 65535, 65535)
MAX_CLUSTER = 8
REGISTERS = 65536
"""32-bit registers of one multiprocessor."""


@dataclass(frozen=True)
class Target:
    """An architecture, and the limits of one device that has it.

    A block may have `shared` bytes of shared memory, and `threads` threads fit on a multiprocessor.
    `cluster` is the most blocks that the device runs as a cluster, if its architecture has any.
    """

    arch: str
    multiprocessors: int
    shared: int
    threads: int
    cluster: int = MAX_CLUSTER

    @property
    def capability(self) -> int:
        return int(self.arch.removeprefix("sm_"))

    @property
    def has_clusters(self) -> bool:
        """Whether there are thread block clusters, and with them TMA."""
        return self.capability >= 90

    @property
    def has_multicast(self) -> bool:
        """Whether TMA itself can write to another block of a cluster.

        On sm_120, ptxas turns every load that might do so into a call of a routine of the driver.
        """
        return 90 <= self.capability < 120

    @property
    def has_dependent_launches(self) -> bool:
        """Whether a kernel may start before the one ahead of it in its stream has ended."""
        return self.capability >= 90

    @property
    def largest_cluster(self) -> int:
        """The most blocks that a schedule may put in one cluster: a power of two."""
        most = min(self.cluster, self.multiprocessors) if self.has_clusters else 1
        return 1 << most.bit_length() - 1

    @property
    def has_wgmma(self) -> bool:
        return self.capability == 90


TARGETS = {
    "sm_80": Target("sm_80", 108, 163 << 10, 2048),
    "sm_86": Target("sm_86", 82, 99 << 10, 1536),
    "sm_89": Target("sm_89", 128, 99 << 10, 1536),
    "sm_90": Target("sm_90", 132, 227 << 10, 2048),
    "sm_100": Target("sm_100", 148, 227 << 10, 2048),
    "sm_120": Target("sm_120", 170, 99 << 10, 1536),
}
DEFAULT_TARGET = TARGETS["sm_90"]
_LIMITS = ("multiprocessors", "shared", "threads")


@irdl_attr_definition
class TargetAttr(Data[Target]):
    """`#kernel.target<sm_90, multiprocessors 2>`; a limit left out is the architecture's.

    An architecture that `TARGETS` does not list gets the modest limits of sm_89.
    """

    name = "kernel.target"

    def print_parameter(self, printer: Printer) -> None:
        limits = "".join(f", {name} {getattr(self.data, name)}" for name in _LIMITS)
        limits += f", cluster {self.data.cluster}" * (self.data.cluster != MAX_CLUSTER)
        printer.print_string(f"<{self.data.arch}{limits}>")

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> Target:
        with parser.in_angle_brackets():
            arch = parser.parse_identifier()
            if not arch.removeprefix("sm_").isdigit():
                parser.raise_error(f"`{arch}` is not an architecture such as sm_90")
            target = dataclasses.replace(TARGETS.get(arch, TARGETS["sm_89"]), arch=arch)
            while parser.parse_optional_punctuation(","):
                name = parser.parse_keyword_in((*_LIMITS, "cluster"))
                value = parser.parse_integer()
                if value < 1:
                    parser.raise_error(f"{name} must be positive")
                target = dataclasses.replace(target, **{name: value})  # type: ignore[arg-type]
        return target


def target_of(module: ModuleOp) -> Target:
    attribute = module.attributes.get("target")
    return attribute.data if isinstance(attribute, TargetAttr) else DEFAULT_TARGET


def set_target(module: ModuleOp, target: Target) -> None:
    module.attributes["target"] = TargetAttr(target)
