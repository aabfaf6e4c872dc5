"""The list of passes, and `Pipeline`, which runs them."""
