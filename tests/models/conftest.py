import pytest
import torch

from kexp.bench.jobs import MARK_BYTES, Station
from kexp.records import DeviceSpec


@pytest.fixture
def station(tmp_path):
    """A worker's station in this process, whose settings are put back afterwards."""
    (tmp_path / "mark").write_bytes(b" " * MARK_BYTES)
    threads = torch.get_num_threads()
    with torch.no_grad():
        yield Station(DeviceSpec(allocator="default"), tmp_path / "sources", tmp_path / "mark")
    torch.set_num_threads(threads)
