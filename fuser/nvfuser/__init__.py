"""nvFuser's Python interface. A definition is recorded, then replayed under `fuser.jit`."""

from fuser.nvfuser.definition import FusionDefinition
from fuser.nvfuser.dtypes import DataType, torch_dtype_to_nvfuser_dtype

__all__ = ["DataType", "FusionDefinition", "torch_dtype_to_nvfuser_dtype"]
