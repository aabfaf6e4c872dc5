"""The command-line tools, `fuser-opt` and `fuser-run`."""
