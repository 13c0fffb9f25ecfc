import pytest
import torch


@pytest.fixture
def replays(monkeypatch):
    """Grows by one whenever a CUDA graph is replayed."""
    seen, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: seen.append(replay(graph)))
    monkeypatch.setattr("cellfuse.runtime.cuda.graphs._is_alone", lambda: True)  # pytest has threads
    return seen
