"""`fuser.jit`: from a call of a NumPy function to a program that fits its arguments."""

from fuser.jitting.function import jit

__all__ = ["jit"]
