"""What the passes share that turn a nest of scalar accesses into an instruction on a whole tile."""
