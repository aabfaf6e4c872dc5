"""Passes on the kernel dialect."""
