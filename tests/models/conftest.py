import pytest
import torch

from kexp.bench.jobs import MARK_BYTES, WorkerContext
from kexp.records import DeviceSpec


@pytest.fixture
def context(tmp_path):
    """A worker's context in this process, whose settings are put back afterwards."""
    (tmp_path / "mark").write_bytes(b" " * MARK_BYTES)
    threads = torch.get_num_threads()
    with torch.no_grad():
        yield WorkerContext(DeviceSpec(allocator="default"), tmp_path / "sources", tmp_path / "mark")
    torch.set_num_threads(threads)
