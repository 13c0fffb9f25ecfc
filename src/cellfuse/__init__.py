"""Recurrent cells written as one step of PyTorch, run at fused-kernel speed."""

import lazy_loader

# The names are listed in __init__.pyi and load on first use, so `cellfuse --help` never imports torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
