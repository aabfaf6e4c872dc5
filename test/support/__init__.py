"""What tests share: `from support import assert_close, check, randn`."""

from support.numerics import assert_close, randn, widen
from support.running import check, default_device, has_gpu

__all__ = ["assert_close", "check", "default_device", "has_gpu", "randn", "widen"]
