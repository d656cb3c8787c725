import os
from pathlib import Path

from kexp.records import DeviceSpec
from kexp.workflows.locks import device_lock
from kexp.workflows.outcome import silent

TAKE = """
import signal, sys
from kexp.workflows.locks import device_lock
from kexp.records import DeviceSpec
with device_lock(DeviceSpec(sys.argv[1]), lambda notice: print(notice.text)):
    print("taken")
    signal.pause()
"""


def test_a_second_command_waits_for_the_device_until_the_first_is_gone(python):
    first = python("-c", TAKE, "cpu")
    assert first.stdout.readline() == "taken\n"
    assert python("-c", TAKE, "cuda").stdout.readline() == "taken\n"
    second = python("-c", TAKE, "cpu")
    assert second.stdout.readline().startswith("Waiting for another kexp command")
    first.kill()
    assert second.stdout.readline() == "taken\n"


def test_a_card_is_locked_under_its_outside_name_and_may_be_locked_again(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,3")
    with device_lock(DeviceSpec("cuda", index=1), silent), device_lock(DeviceSpec("cuda", index=1), silent):
        assert (Path(os.environ["KEXP_LOCK_DIR"]) / "kexp-cuda-3.lock").exists()
