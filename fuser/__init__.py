"""fuser: a GPU fusion compiler."""
