"""The runtime: compiled programs, their host code and caches, and the array libraries."""
