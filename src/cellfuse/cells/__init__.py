"""The equations of the built-in cells, in plain PyTorch."""
