"""Prints kernels as CUDA, builds them with NVRTC and launches them. Only a launch needs a GPU."""

from fuser.backend_cuda.nvrtc import Binary, build, build_all, to_ptx
from fuser.backend_cuda.printer import print_kernel, print_module
from fuser.backend_cuda.source import Source

__all__ = ["Binary", "Source", "build", "build_all", "print_kernel", "print_module", "to_ptx"]
