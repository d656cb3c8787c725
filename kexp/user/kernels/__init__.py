"""The `file` family: the user's own kernels, from a file or a folder of files. They are read here, and never run."""

import ast
from collections.abc import Iterator, Sequence
from pathlib import Path

from kexp.errors import KexpError
from kexp.records import Candidate, Workload
from kexp.user import files
from kexp.user.kernels import declarations
from kexp.user.kernels.entry import Signature, entry_source

ENTRIES = ("kernel", "ModelNew")
MAX_FOLDER_FILES = 1000


def propose(given: str, workload: Workload) -> list[Candidate]:
    """The candidates of `k.py`, `k.py:name` or a folder: one for each file, and for each point of a declared grid."""
    path, name = Path(given).expanduser().absolute(), None
    if not path.exists() and given.rpartition(":")[2].isidentifier() and ":" in given:
        file, _, name = given.rpartition(":")
        path = Path(file).expanduser().absolute()
    signature = Signature(workload)
    if not path.is_dir():
        return _of_file(path, name, signature)
    files = [file for file in sorted(path.glob("*.py")) if not file.name.startswith(".")]
    if len(files) > MAX_FOLDER_FILES:
        raise KexpError(f"{path} holds {len(files)} Python files, and the limit is {MAX_FOLDER_FILES}.")
    if candidates := [candidate for file in files for candidate in _of_folder_file(file, name, signature)]:
        return candidates
    raise KexpError(f"No .py file in {path} defines {name or 'a function `kernel` or a class `ModelNew`'}.")


def of_files(paths: Sequence[Path], workload: Workload) -> list[Candidate]:
    """The candidates of these files, as if a folder held just them."""
    signature = Signature(workload)
    return [candidate for path in paths for candidate in _of_folder_file(path, None, signature)]


def _of_folder_file(path: Path, name: str | None, signature: Signature) -> list[Candidate]:
    """Skip a file with no entry, as a helper. A faulty file becomes a build error, so that the others still run."""
    try:
        bound = _bindings(files.parse(path))
        return _of_file(path, name, signature) if bound.keys() & ([name] if name else ENTRIES) else []
    except KexpError as error:
        params = {"candidate": f"{path}:{name}" if name else str(path)}
        return [Candidate("file", path.name, {"kernel.py": f"raise ImportError({str(error)!r})\n"}, params=params)]


def _of_file(path: Path, name: str | None, signature: Signature) -> list[Candidate]:
    sources, file = files.collect(path)
    tree, problem = files.parse(path), signature.workload.op.problem
    bound = _bindings(tree)
    entry = name or next((each for each in (ENTRIES[::-1] if problem else ENTRIES) if each in bound), None)
    if entry is None or (entry not in bound and "*" not in bound):
        defined = [f"{key} (line {node.lineno})" for key, node in bound.items() if hasattr(node, "body")]
        raise KexpError(
            f"{path} defines no {name or 'function `kernel` or class `ModelNew`'}. It has "
            f"{', '.join(defined[:8]) or 'no function'}; name one as in candidate={path.name}:NAME."
        )
    # KernelBench fixes a problem's shapes, so a solution need not handle any others unless it opts in.
    defaults = dict.fromkeys(declarations.FLAGS, True) if problem else {}
    declared = declarations.read(path, tree, signature.tensors, defaults)
    is_class = entry == "ModelNew" or isinstance(bound.get(entry), ast.ClassDef)
    _check_signature(path, bound.get(entry), signature, list(declared.grid))

    stored = {f"source/{each}": text for each, text in sources.items()} | (problem.sources if problem else {})
    return [
        Candidate(
            "file",
            " ".join([path.name, *(f"{key}={value}" for key, value in point.items())]),
            stored | {"kernel.py": entry_source(signature, file, entry, is_class, declared, point)},
            params=point | {"candidate": f"{path}:{name}" if name else str(path)},
        )
        for point in declared.points
    ]


def _top_level(node: ast.AST) -> Iterator[ast.AST]:
    """Every node that runs when the module does, those under `if` and `try` included."""
    for child in ast.iter_child_nodes(node):
        yield child
        if not isinstance(child, ast.FunctionDef | ast.ClassDef | ast.Lambda):
            yield from _top_level(child)


def _bindings(tree: ast.AST) -> dict[str, ast.FunctionDef | ast.ClassDef | ast.Name | ast.alias]:
    """The last node to bind each name."""
    bound: dict[str, ast.FunctionDef | ast.ClassDef | ast.Name | ast.alias] = {}
    for node in _top_level(tree):
        match node:
            case ast.FunctionDef(name) | ast.ClassDef(name) | ast.Name(name, ast.Store()):
                bound[name] = node
            case ast.alias(name, alias):
                bound[alias or name] = node
    return bound


def _check_signature(path: Path, node: ast.AST | None, signature: Signature, grid: list[str]) -> None:
    """Check what the source alone shows. Any other mismatch appears as an error in the first case."""
    wanted = signature.names
    if isinstance(node, ast.ClassDef):
        node, wanted, grid = _bindings(node).get("forward"), ["self", *signature.inputs], []
    if not isinstance(node, ast.FunctionDef):
        return
    if any(ast.unparse(decorator).startswith("triton.jit") for decorator in node.decorator_list):
        raise KexpError(
            f"{path}, line {node.lineno}: {node.name} is the Triton kernel itself. Name the Python function that "
            f"launches it, as in candidate={path.name}:NAME."
        )
    taken = node.args
    positional = [argument.arg for argument in (*taken.posonlyargs, *taken.args)]
    keywords = [*positional[len(wanted) :], *(argument.arg for argument in taken.kwonlyargs)]
    required = positional[len(wanted) : len(positional) - len(taken.defaults)]
    required += [each.arg for each, default in zip(taken.kwonlyargs, taken.kw_defaults, strict=True) if not default]
    too_few = len(positional) < len(wanted) and not taken.vararg
    if not node.decorator_list and (
        too_few or set(required) - set(grid) or (set(grid) - set(keywords) and not taken.kwarg)
    ):
        call = ", ".join([*wanted, *(f"{name}=..." for name in grid)])
        raise KexpError(
            f"{path}, line {node.lineno}: {node.name} takes ({ast.unparse(taken)}), but must take ({call})."
        )
