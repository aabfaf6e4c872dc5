"""nvFuser's Python interface. A definition is recorded, then replayed under `fuser.jit`."""

from fuser.nvfuser.definition import FusionDefinition
from fuser.nvfuser.dtypes import DataType, torch_dtype_to_nvfuser_dtype
from fuser.nvfuser.record import Value as TensorView

__all__ = ["DataType", "FusionDefinition", "TensorView", "torch_dtype_to_nvfuser_dtype"]
