"""NVIDIA's Python bindings, which some platforms lack. The simulator and the passes need none."""

from __future__ import annotations

from typing import Any

from fuser.dialects.errors import FuserError

__all__ = ["IS_INSTALLED", "cuda", "load_nvidia_dynamic_lib", "nvrtc"]


class _Missing:
    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        raise FuserError(
            "building and running CUDA needs the package cuda-bindings, which is not installed; "
            'device="sim" runs kernels without it'
        )


try:
    from cuda.bindings import driver as cuda
    from cuda.bindings import nvrtc
    from cuda.pathfinder import load_nvidia_dynamic_lib

    IS_INSTALLED = True
except ImportError:
    cuda = nvrtc = load_nvidia_dynamic_lib = _Missing()
    IS_INSTALLED = False
