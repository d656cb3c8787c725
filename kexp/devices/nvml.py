"""What the driver says about a card. Only queries: none needs root, and none changes a setting."""

from collections.abc import Callable
from typing import Any

import pynvml

# The bits of NVML's clock event reasons. The power cap is left out of FAULTS: it is normal at full load.
THROTTLES = {0x4: "power cap", 0x8: "hardware slowdown", 0x20: "heat", 0x40: "overheating", 0x80: "power brake"}
FAULTS = 0x8 | 0x20 | 0x40 | 0x80
# The fields that change from moment to moment, and so do not tell one environment from another.
READINGS = ("sm_clock_mhz", "memory_clock_mhz", "temperature_c", "throttling", "other_gpu_processes")


def throttle_names(reasons: int) -> str:
    return ", ".join(name for bit, name in THROTTLES.items() if reasons & bit) or "none"


def _ask(query: Callable[..., Any], *args: Any) -> Any:
    """None where the driver cannot say: containers, WSL and partitioned cards each refuse some queries."""
    try:
        return query(*args)
    except pynvml.NVMLError:
        return None


class Card:
    """Found by UUID, because NVML numbers the cards in its own order and ignores CUDA_VISIBLE_DEVICES."""

    def __init__(self, uuid: str) -> None:
        _ask(pynvml.nvmlInit)
        self._handle = _ask(pynvml.nvmlDeviceGetHandleByUUID, f"GPU-{uuid}")

    def fields(self) -> dict[str, str]:
        reasons = self._read(pynvml.nvmlDeviceGetCurrentClocksThrottleReasons)
        processes = self._read(pynvml.nvmlDeviceGetComputeRunningProcesses)
        fields = {
            "driver": _ask(pynvml.nvmlSystemGetDriverVersion),
            "sm_clock_mhz": self._read(pynvml.nvmlDeviceGetClockInfo, pynvml.NVML_CLOCK_SM),
            "sm_clock_max_mhz": self._read(pynvml.nvmlDeviceGetMaxClockInfo, pynvml.NVML_CLOCK_SM),
            "memory_clock_mhz": self._read(pynvml.nvmlDeviceGetClockInfo, pynvml.NVML_CLOCK_MEM),
            "power_limit_mw": self._read(pynvml.nvmlDeviceGetEnforcedPowerLimit),
            "temperature_c": self._read(pynvml.nvmlDeviceGetTemperature, pynvml.NVML_TEMPERATURE_GPU),
            "throttling": None if reasons is None else throttle_names(reasons),
            # Counted, not matched: inside a container the driver reports the host's process ids.
            "other_gpu_processes": len(processes) - 1 if processes else None,
        }
        return {name: "unknown" if value is None else str(value) for name, value in fields.items()}

    def disturbances(self) -> tuple[str, ...]:
        faults = (self._read(pynvml.nvmlDeviceGetCurrentClocksThrottleReasons) or 0) & FAULTS
        if not faults:
            return ()
        return (f"the GPU lowered its clocks ({throttle_names(faults)}); let it cool, or check its power supply",)

    def _read(self, query: Callable[..., Any], *args: Any) -> Any:
        return None if self._handle is None else _ask(query, self._handle, *args)
