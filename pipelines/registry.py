"""The one list of passes, in the order in which they run, and the named pipelines.

A line names a module under `passes/`. The module `tensor.lower_to_iterdomain` holds the pass
`lower-to-iterdomain`, and is imported when that pass is first used. `to-iterdomain` ends with
scheduled and guarded stages, `to-kernel` with `lower-to-kernel`, and `default` with kernels that
can be printed or simulated.
"""

from __future__ import annotations

import importlib

from xdsl.passes import ModulePass

# fmt: off
CLEAN_UP: tuple[str, ...] = (
)
TO_ITERDOMAIN: tuple[str, ...] = (
    *CLEAN_UP,
)
TO_KERNEL: tuple[str, ...] = (
    *TO_ITERDOMAIN,
)
DEFAULT: tuple[str, ...] = (
    *TO_KERNEL,
)
# fmt: on

AUTOMATIC_ONLY: tuple[str, ...] = ()
"""The modules above that change axes or reductions, which a manual schedule must see intact."""


def _name(module: str) -> str:
    return module.rpartition(".")[2].replace("_", "-")


PASSES = {_name(module): module for module in DEFAULT}
PIPELINES = {
    "clean-up": [*map(_name, CLEAN_UP)],
    "to-iterdomain": [*map(_name, TO_ITERDOMAIN)],
    "to-kernel": [*map(_name, TO_KERNEL)],
    "default": [*map(_name, DEFAULT)],
}


def pass_class(name: str) -> type[ModulePass]:
    module = importlib.import_module(f"fuser.passes.{PASSES[name]}")
    classes = [value for value in vars(module).values() if isinstance(value, type)]
    (found,) = (c for c in classes if issubclass(c, ModulePass) and vars(c).get("name") == name)
    return found
