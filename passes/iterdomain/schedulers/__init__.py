"""The automatic schedulers. Each is a function of a schedule that only calls its primitives."""
