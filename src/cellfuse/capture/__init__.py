"""A loop as one node of the graphs that `torch.export` and `torch.compile` capture.

Dynamo traces most of this package, so it computes with tensors where the drivers use NumPy. Importing it
imports Dynamo, which takes a second.
"""
