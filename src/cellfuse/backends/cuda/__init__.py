"""Loops as persistent Triton kernels."""
