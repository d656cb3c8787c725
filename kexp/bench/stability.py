"""The gate's stability check, for measurements that are not replicates: a profile's passes and the ceilings' probes."""

import time
from collections.abc import Callable
from typing import TypeVar

from kexp.devices.device import Device
from kexp.errors import KexpError
from kexp.gates.gate import PATIENCE, disturbance

T = TypeVar("T")

PAUSE_S = 0.1  # after a disturbed measurement, so that the retries of a short one outlast a burst of a second


class Disturbed(KexpError):
    """Measuring again did not help. The message is the cause, with its remedy."""


class Stability:
    def __init__(self, device: Device, max_waiting_share: float) -> None:
        self._device, self._max_waiting_share = device, max_waiting_share
        self._steady = self._disturbed = 0
        self.waiting_share = 0.0  # the worst among the measurements that were kept

    def measure(self, step: Callable[..., T], *arguments: object) -> T:
        """Repeat a step until the device reports no disturbance. Gives up when the gate would, over all its steps."""
        while True:
            with self._device.watch() as conditions:
                result = step(*arguments)
            cause = disturbance(conditions.waiting_share, conditions.disturbances, self._max_waiting_share)
            if cause is None:
                self._steady += 1
                self.waiting_share = max(self.waiting_share, conditions.waiting_share)
                return result
            self._disturbed += 1
            if self._disturbed > max(PATIENCE, self._steady):
                raise Disturbed(cause)
            time.sleep(PAUSE_S)
