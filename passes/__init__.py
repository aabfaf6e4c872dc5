"""Rewrites of the IR, one pass a file, in a folder per level."""
