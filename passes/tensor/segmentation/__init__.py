"""The steps of the `segment` pass. docs/segmentation.md explains them."""
