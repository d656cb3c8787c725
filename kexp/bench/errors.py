"""Tells a candidate's own exceptions from those that the machine or its tools cause."""

import re
import subprocess
import traceback
from collections.abc import Iterator
from pathlib import Path
from types import FrameType

import torch

import kexp
from kexp import devices
from kexp.bench.tolerance import Wrong
from kexp.errors import KexpError
from kexp.runtime.imports import PREFIX, located

MAX_FRAMES = 8  # of a library's, in a failure's message

# By the name of the exception's class, since Triton may not be installed.
BUILD_FAILURES = {
    "OutOfResources": "it does not fit this card",
    "PTXASError": "it cannot be compiled for this card",
    subprocess.CalledProcessError.__name__: "a tool that builds it failed",
}
MISSING_TOOLS = re.compile("Failed to find C compiler|libcuda.so cannot|CUDA_HOME|Ninja is required")
NO_MEMORY = re.compile("can't allocate memory|std::bad_alloc|Cannot allocate memory|failed to map segment")
NO_DRIVER = re.compile("0 active drivers")
NAMES_A_GPU = re.compile(r"(?<![a-z/])(cuda|gpus?|nvidia)(?![a-z/])", re.IGNORECASE)
# What Triton's interpreter lacks, by the error that it causes.
INTERPRETER_GAPS = {
    "pass a float argument as a Triton value": re.compile("'float' object has no attribute"),
    "run `triton.autotune`, or anything else that asks for a driver": NO_DRIVER,
    "run this operation": re.compile(
        "(not supported|not implemented|unsupported) in (the )?interpreter", re.IGNORECASE
    ),
}
FROM_LIBDEVICE = re.compile("NoneType|`_semantic` argument")  # there its functions return None, or need the compiler
INTERPRETED_BFLOAT16 = "Triton's interpreter computes bfloat16 wrongly. Check in float32 or float16, or on a GPU"


def fault_of(error: BaseException) -> Wrong:
    """`torch.compile` and Triton's interpreter wrap what is raised, so this error's causes count too."""
    for cause in _causes(error):
        if limit := _limit(cause):
            return Wrong("environment", f"{limit}: {located(cause)}")
        if failure := BUILD_FAILURES.get(type(cause).__name__):
            return Wrong("build", f"{failure}: {located(cause)}")
    return Wrong("exception", f"it raised {located(error)}{library_traceback(error)}")


def own_fault(error: Exception, task: str) -> KexpError:
    """For an error in kexp's own work, which says nothing about a kernel."""
    if any(map(_is_out_of_memory, _causes(error))):
        return KexpError(f"kexp has too little memory to {task}. Choose a smaller shape, or raise the memory limit.")
    traceback.print_exception(error)
    return KexpError(f"kexp could not {task}: {error if isinstance(error, KexpError) else located(error)}")


def library_traceback(error: BaseException) -> str:
    """The frames from the user's file down to the root cause, or nothing if that file itself raised the error."""
    frames = [frame for cause in _causes(error) for frame in traceback.walk_tb(cause.__traceback__)]
    frames = [each for each in frames if not Path(each[0].f_code.co_filename).is_relative_to(kexp.__path__[0])]
    if not frames or _is_users(frames[-1][0]):
        return ""
    start = max((place for place, (frame, _) in enumerate(frames) if _is_users(frame)), default=0)
    shown = [frames[start], *frames[start + 1 :][-MAX_FRAMES:]]
    return "\n" + "".join(traceback.StackSummary.extract(iter(shown)).format()).rstrip()


def _is_users(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).startswith(PREFIX)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__ or getattr(error, "inner_exception", None)


def _is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or bool(NO_MEMORY.search(str(error)))


def _limit(error: BaseException) -> str | None:
    """What the environment lacks, if that caused the error."""
    text, frames = str(error), list(traceback.walk_tb(error.__traceback__))
    if _is_out_of_memory(error):
        return "there is too little free memory"
    if isinstance(error, ModuleNotFoundError):
        return "a package that it needs is not installed"
    if MISSING_TOOLS.search(text):
        return "a tool that builds it is missing"
    if devices.interprets_triton():
        if gap := next((gap for gap, pattern in INTERPRETER_GAPS.items() if pattern.search(text)), None):
            return f"Triton's interpreter cannot {gap}, so it needs a GPU"
        if FROM_LIBDEVICE.search(text) and any(_is_users(frame) and _sees_libdevice(frame) for frame, _ in frames):
            return "Triton's interpreter has no libdevice, so it needs a GPU"
    if torch.cuda.is_initialized():
        return None
    if NO_DRIVER.search(text) or "cannot be accessed from Triton" in text:
        return "Triton needs device=cuda and a GPU, or else TRITON_INTERPRET=1"
    # An assertion has no message to go by, so its line counts, as in `assert x.is_cuda`.
    line = traceback.extract_tb(error.__traceback__)[-1].line if isinstance(error, AssertionError) and frames else ""
    needs_one = isinstance(error, AssertionError | RuntimeError | ValueError) and NAMES_A_GPU.search(
        f"{text[:200]} {line}"
    )
    return "it needs device=cuda and a GPU" if needs_one else None


def _sees_libdevice(frame: FrameType) -> bool:
    names = (getattr(value, "__module__", None) or getattr(value, "__name__", "") for value in frame.f_globals.values())
    return any(str(name).endswith("libdevice") for name in names)
