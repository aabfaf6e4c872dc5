"""Pipelines of passes, and compiling and running a module."""

from fuser.pipelines.compile import compile_module, find_device
from fuser.pipelines.libraries import facts_of
from fuser.pipelines.pipeline import Pipeline
from fuser.pipelines.program import Program

__all__ = ["Pipeline", "Program", "compile_module", "facts_of", "find_device"]
