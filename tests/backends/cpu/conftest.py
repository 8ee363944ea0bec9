import pytest

from onward.backends import cpu


@pytest.fixture
def without_loops(monkeypatch):
    """Leaves the ops around a kernel to ONNX Runtime. Fused, each new shape would start the compiler."""
    monkeypatch.setattr(cpu, "fuse_loops", lambda graph, *_, **__: graph)
