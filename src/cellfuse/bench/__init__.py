"""Time a cell beside the peers that are installed. `cellfuse bench` prints what `compare` returns."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
