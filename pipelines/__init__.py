"""Pipelines of passes, and compiling and running a module."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fuser.pipelines.compile import compile_module, find_device
    from fuser.pipelines.libraries import facts_of
    from fuser.pipelines.pipeline import Pipeline
    from fuser.pipelines.program import Program
else:  # To run passes alone, nothing of CUDA has to be loaded.

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        home = {"facts_of": "libraries", "Pipeline": "pipeline", "Program": "program"}
        return getattr(importlib.import_module(f"{__name__}.{home.get(name, 'compile')}"), name)


__all__ = ["Pipeline", "Program", "compile_module", "facts_of", "find_device"]
