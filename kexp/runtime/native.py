"""Builds a C++ source into a shared library, caches it by content, and loads it."""

import contextlib
import contextvars
import ctypes
import fcntl
import functools
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
import uuid
from collections.abc import Callable, Hashable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from kexp.runtime import openmp
from kexp.runtime.isa import Level, cpu_features, levels_for

NO_COMPILER = (
    "No C++ compiler was found. Install one (`apt install g++`, `dnf install gcc-c++` or `xcode-select --install`), "
    "or name yours in CXX."
)
FLAGS = (
    "-std=c++17",
    "-O2",
    "-ffp-contract=fast",
    "-fno-math-errno",
    "-fno-exceptions",
    "-fPIC",
    "-shared",
    *(("-undefined", "dynamic_lookup") if sys.platform == "darwin" else ()),
)
TUNING = (
    "-mtune=native",  # orders instructions for this CPU, and adds none that another CPU of the level lacks
    # GCC tuned for AMD leaves a lone chain of multiply-adds unfused, so a result would round by the size of its tile.
    "--param=avoid-fma-max-bits=0",
)
MESSAGE_LIMIT = 4000  # characters of the compiler's output; the first error is the one that matters

Loaded = TypeVar("Loaded")

_reusing = contextvars.ContextVar[dict[Hashable, Any] | None]("reusing", default=None)
_loaded: dict[Hashable, Any] = {}


class BuildError(Exception):
    """The message is the compiler's, or says how to get one."""


def compiler() -> str | None:
    """The command that compiles C++: the one in CXX, or else the first usual one on the path."""
    chosen = os.environ.get("CXX", "").strip()
    commands = [chosen] if chosen else ["g++", "clang++", "c++"]
    return next((command for command in commands if shutil.which(shlex.split(command)[0])), None)


def own_level(source: Path) -> Level:
    return levels_for(source, cpu_features())[0]


def build(source: Path, level: Level | None = None) -> Path:
    """Return the shared library for this source and the headers beside it, compiling it if it is not cached."""
    command = compiler()
    if command is None:
        raise BuildError(NO_COMPILER)
    words, flags = shlex.split(command), (*(level or own_level(source)).flags, *TUNING)
    installed = Path(shutil.which(words[0]) or words[0]).stat()  # an upgrade changes these, and costs no process
    toolchain = (command, installed.st_size, installed.st_mtime_ns, FLAGS, flags)
    library = cache_folder() / f"{_digest(_content_key(source), toolchain, sorted(cpu_features()))}.so"
    if library.exists():
        return library
    with library.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # the system frees it if this process is killed
        if not library.exists():
            _compile([*words, *(flag for flag in flags if _accepts(command, flag))], source, library)
    return library


@contextlib.contextmanager
def reusing_loads(loaded: dict[Hashable, Any] = _loaded) -> Iterator[None]:
    """Within this context, identical code is loaded once, into `loaded`. Nothing is unloaded, so loads pile up."""
    token = _reusing.set(loaded)
    try:
        yield
    finally:
        _reusing.reset(token)


def load_or_reuse(key: Hashable, load_anew: Callable[[], Loaded]) -> Loaded:
    """Outside `reusing_loads`, always load anew, so that the timer samples different code addresses."""
    if (loaded := _reusing.get()) is None:
        return load_anew()
    if key not in loaded:
        loaded[key] = load_anew()
    return loaded[key]


def load(source: Path) -> ctypes.CDLL:
    """Load the best binary beside the source that this CPU runs. With none, load a fresh copy of a build."""
    key, levels = _content_key(source), levels_for(source, cpu_features())
    return load_or_reuse((key, levels[0]), lambda: _load(source, [_kept_path(source, key, level) for level in levels]))


def _load(source: Path, kept: list[Path]) -> ctypes.CDLL:
    openmp.library()
    binary = next(filter(Path.exists, kept), None) or _format1_path(source)
    if binary.exists():
        with contextlib.suppress(OSError):  # its folder may be mounted noexec
            return ctypes.CDLL(str(binary.absolute()))
        try:
            return _load_copy(binary)
        except BuildError:  # it may need a newer C library
            if compiler() is None:
                raise
    return _load_copy(build(source))


def _load_copy(binary: Path) -> ctypes.CDLL:
    """Each copy has a name of its own, and so is loaded at a new address."""
    for folder in (cache_folder, tempfile.gettempdir):
        try:
            copy = Path(folder()) / f"loading-{uuid.uuid4().hex}.so"
            try:
                return ctypes.CDLL(str(shutil.copyfile(binary, copy)))
            finally:
                copy.unlink(missing_ok=True)
        except OSError as error:
            failure = error
    raise BuildError(f"{binary} cannot be loaded: {failure}. If folders are noexec, set XDG_CACHE_HOME to another.")


def function(library: ctypes.CDLL, name: str) -> Callable[..., Any]:
    """Return the function declared with `KEXP_EXPORT(name)`. Its call overhead is a tenth of ctypes'."""
    return ctypes.PYFUNCTYPE(ctypes.py_object)((f"kexp_export_{name}", library))()


def keep_binary(source: Path, level: Level) -> None:
    """Put the library beside its source, where `load` finds it on any CPU of that level, with no compiler."""
    kept = _kept_path(source, _content_key(source), level)
    if not kept.exists():
        partial = kept.with_suffix(f".{uuid.uuid4().hex}")
        shutil.copyfile(build(source, level), partial)
        partial.replace(kept)


@functools.cache
def _accepts(command: str, flag: str) -> bool:
    """A flag that an old compiler lacks, as GCC 9 does those for bfloat16, is left out. That costs only speed."""
    probe = [*shlex.split(command), flag, "-E", "-x", "c++", os.devnull]
    return subprocess.run(probe, capture_output=True).returncode == 0


def _compile(words: list[str], source: Path, library: Path) -> None:
    with tempfile.TemporaryDirectory(dir=library.parent) as folder:
        partial = Path(folder) / library.name
        command = [*words, *FLAGS, f"./{source.name}", "-o", str(partial)]
        done = subprocess.run(command, cwd=source.parent, capture_output=True, text=True, errors="replace")
        if done.returncode:
            raise BuildError(done.stderr.strip()[:MESSAGE_LIMIT] or f"{words[0]} exited with {done.returncode}.")
        partial.replace(library)


def _kept_path(source: Path, key: str, level: Level) -> Path:
    return source.with_name(f"{source.stem}.{key}.{level.name}.so")


def _format1_path(source: Path) -> Path:
    """kexp 0.1 kept one binary, built with these flags and named for every feature of its CPU."""
    cpu = "-mcpu=native" if platform.machine() in ("aarch64", "arm64") else "-march=native"
    flags = ("-std=c++17", "-O2", cpu, "-ffp-contract=fast", "-fno-math-errno", "-fno-exceptions", "-fPIC", "-shared")
    linking = ("-undefined", "dynamic_lookup") if sys.platform == "darwin" else ()
    key = _digest(_texts(source), flags + linking, sys.platform, platform.machine(), sorted(cpu_features()))
    return source.with_name(f"{source.stem}.{key}.so")


def _content_key(source: Path) -> str:
    return _digest(_texts(source), sys.platform, platform.machine())


def _texts(source: Path) -> list[tuple[str, bytes]]:
    headers = sorted(path for path in source.parent.iterdir() if path.suffix in (".h", ".hpp", ".inc"))
    return [(path.name, path.read_bytes()) for path in (source, *headers)]


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def cache_folder() -> Path:
    folder = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser().absolute() / "kexp" / "native"
    with contextlib.suppress(OSError):  # a read-only home, as in many containers
        folder.mkdir(parents=True, exist_ok=True)
    return folder if os.access(folder, os.W_OK) and folder.is_dir() else Path(_private_cache().name)


@functools.cache
def _private_cache() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="kexp-")
