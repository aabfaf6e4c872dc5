"""Limits on the size of a program. All are far above real use; past them comes a quick refusal."""

MAX_TEXT = 32 << 20
"""Bytes of IR text."""
MAX_OPS = 200_000
"""Ops in a module."""
MAX_RANK = 64
"""Axes of an array, as in NumPy."""
MAX_NESTING = 64
"""Brackets of any kind open at once in IR text, and regions inside one another."""
