"""The files of an exported package (its entry, the runtime and the bundle), and what they depend on."""

import ast
import hashlib
import json
import sys
import tempfile
from collections.abc import Mapping
from importlib import metadata
from pathlib import Path, PurePosixPath
from typing import Any

from kexp import __version__, runtime
from kexp.compiler.pipeline import RUNTIME_FILES
from kexp.errors import KexpError
from kexp.runtime import native
from kexp.runtime.bundle import MANIFEST
from kexp.runtime.imports import NEVER_LOCAL
from kexp.search.bundling import keep_binaries
from kexp.workflows.export.vendoring import VENDORED, imported, nodes, redirected

TORCH = "torch>=2.11"  # as in pyproject.toml
EXPORT_MACRO = b"KEXP_EXPORT"  # in each C++ kernel that the runtime builds and loads
COMPILED = (".c", ".cc", ".cpp", ".cxx", ".cu", ".mm")
BUILD_AT_RUN_TIME = ("torch.compile", "torch.utils.cpp_extension")

ENTRY = '''"""Kernels that kexp tuned, with the runtime that runs them. `BUNDLE` is their folder."""

from pathlib import Path

from kexp import runtime
from kexp.runtime import *

BUNDLE = Path(__file__).with_name("bundle")


def apply(model, **options):
    """Apply a model's kernels to `model` in place, and return the handle. Options are those of `runtime.apply`."""
    return runtime.apply(model, BUNDLE, **options)


def load(**options):
    """Return an op's kernel, as a function with the op's signature."""
    return runtime.load(BUNDLE, **options)
'''
OP_ENTRY = '''"""A kernel that kexp tuned. Importing this package registers it with `torch.library`."""

from pathlib import Path

from kexp.runtime import BundleError
from kexp.runtime.library import register

BUNDLE = Path(__file__).resolve().with_name("bundle")

_kernel = register(BUNDLE, __name__)


def load():
    """Return the kernel, as a function with the op's signature that `torch.compile` can trace."""
    return _kernel
'''


def package_contents(bundle: Path, manifest: Mapping[str, Any], package: str) -> tuple[dict[str, bytes], list[str]]:
    """Return the files by their paths in the package, and its requirements. `manifest` has been checked."""
    stored = {name: (bundle / name).read_bytes() for name in manifest["files"]}
    _refuse_compilers(stored)
    shipped = _redirected(_with_binaries(stored), package)
    hashes = {name: hashlib.sha256(content).hexdigest() for name, content in shipped.items()}
    shipped[MANIFEST] = json.dumps({**manifest, "files": hashes}, indent=2).encode()

    own = {f"{VENDORED}/runtime/{name}": content for name, content in _read(Path(runtime.__file__).parent).items()}
    own[f"{VENDORED}/__init__.py"] = f'"""The runtime of kexp {__version__}, under the MIT licence."""\n'.encode()
    own["__init__.py"] = (OP_ENTRY if "operator" in manifest else ENTRY).encode()
    files = _redirected(own, package) | {f"bundle/{name}": content for name, content in shipped.items()}
    return files, _requirements(stored)


def _read(folder: Path) -> dict[str, bytes]:
    paths = (path for path in sorted(folder.rglob("*")) if path.is_file() and path.parent.name != "__pycache__")
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


def _redirected(files: Mapping[str, bytes], package: str) -> dict[str, bytes]:
    return {name: redirected(name, text, package) if name.endswith(".py") else text for name, text in files.items()}


def _refuse_compilers(files: Mapping[str, bytes]) -> None:
    for name, content in files.items():
        used = []
        for node in nodes(content) if name.endswith(".py") else ():
            used += [ast.unparse(node)] if isinstance(node, ast.Attribute) else imported(node)
        tools = [tool for tool in BUILD_AT_RUN_TIME if any(f"{each}.".startswith(f"{tool}.") for each in used)]
        if tools or (name.endswith(COMPILED) and not name.endswith(RUNTIME_FILES) and EXPORT_MACRO not in content):
            cause = f"uses {tools[0]}" if tools else "is built by the kernel's own code"
            raise KexpError(
                f"{name} {cause}, so the package would need a compiler wherever it runs. "
                "Promote a kernel with family=cpp or family=triton, or deploy the bundle with kexp.runtime."
            )


def _with_binaries(files: Mapping[str, bytes]) -> dict[str, bytes]:
    """Add the binaries that today's runtime looks for, which an earlier release's bundle lacks."""
    with tempfile.TemporaryDirectory() as scratch:
        for name, content in files.items():
            if not (path := Path(scratch, name).resolve()).is_relative_to(Path(scratch).resolve()):
                raise KexpError(f"The bundle is damaged: its manifest lists {name}, which is outside of it.")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
        try:
            keep_binaries([Path(scratch, name) for name in files if name.endswith(".cpp")])
        except native.BuildError as error:
            raise KexpError(f"The bundle has no binary for this CPU, and it cannot be built: {error}") from None
        return _read(Path(scratch))


def _requirements(files: Mapping[str, bytes]) -> list[str]:
    """torch, Triton if it is imported, and any other installed package that a user's kernel or problem imports."""
    sources = {name: content for name, content in files.items() if name.endswith(".py")}
    local = {part for name in sources for part in PurePosixPath(name).with_suffix("").parts} - set(NEVER_LOCAL)
    names = (name for content in sources.values() for node in nodes(content) for name in imported(node))
    modules = {name.partition(".")[0] for name in names} - local - sys.stdlib_module_names - {"kexp", "torch"}
    providers = metadata.packages_distributions() if modules - {"triton"} else {}
    found = {each for module in modules - {"triton"} for each in providers.get(module, ())}
    return [TORCH, *sorted(found | (modules & {"triton"}))]
