"""Loops and matrix products as machine code, generated through LLVM."""
