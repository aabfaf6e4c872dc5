"""Pipelines of passes, and compiling and running a module."""
