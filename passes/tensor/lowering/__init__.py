"""The parts of `lower-to-iterdomain`."""
