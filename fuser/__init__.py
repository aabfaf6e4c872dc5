"""fuser: a GPU fusion compiler. Each name here is imported when it is first used."""

import importlib
from typing import TYPE_CHECKING

__all__ = [
    "ArgumentError", "FuserError", "FuserWarning", "IndexOutOfRangeError", "MatmulSchedule",
    "Pipeline", "SanitizerError", "Schedule", "ScheduleError", "Simulator", "TraceError",
    "clear_cache", "jit", "ops", "parse", "stream", "tag",
]  # fmt: skip

if TYPE_CHECKING:
    from fuser import ops
    from fuser.backend_sim import Simulator
    from fuser.dialects.errors import (
        ArgumentError,
        FuserError,
        FuserWarning,
        IndexOutOfRangeError,
        SanitizerError,
        ScheduleError,
        TraceError,
    )
    from fuser.dialects.module import parse
    from fuser.jitting import jit
    from fuser.ops import tag
    from fuser.passes.iterdomain.schedule import Schedule
    from fuser.passes.iterdomain.schedulers.chain import stream
    from fuser.passes.iterdomain.schedulers.matmul import MatmulSchedule
    from fuser.pipelines.pipeline import Pipeline
    from fuser.runtime.compile import clear_cache
else:
    _HOMES = {
        "MatmulSchedule": "passes.iterdomain.schedulers.matmul",
        "Pipeline": "pipelines.pipeline",
        "Schedule": "passes.iterdomain.schedule",
        "Simulator": "backend_sim",
        "clear_cache": "runtime.compile",
        "jit": "jitting",
        "ops": "ops",
        "parse": "dialects.module",
        "stream": "passes.iterdomain.schedulers.chain",
        "tag": "ops",
    }

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'fuser' has no attribute {name!r}")
        home = importlib.import_module(f"fuser.{_HOMES.get(name, 'dialects.errors')}")
        return globals().setdefault(name, home if name == "ops" else getattr(home, name))

    def __dir__() -> list[str]:
        return __all__
