"""Records the code revisions that a run was made with."""

import json
import platform
import subprocess
from importlib import metadata
from pathlib import Path

import kexp


def revisions() -> dict[str, str]:
    package = Path(kexp.__file__).parent
    # An installed package may be inside another project's repository, whose revision says nothing about kexp.
    own, own_dirty = _git(package.parent) if (package.parent / ".git").exists() else (_installed_commit(), "unknown")
    work, work_dirty = _git(Path.cwd())
    return {
        "kexp_version": kexp.__version__,
        "kexp_revision": own,
        "kexp_dirty": own_dirty,
        "workdir_revision": work,
        "workdir_dirty": work_dirty,
        "python": platform.python_version(),
    }


def _git(folder: Path) -> tuple[str, str]:
    """The commit, and whether a tracked file differs from it."""
    command = ["git", "--no-optional-locks", "status", "--porcelain=v2", "--branch", "--untracked-files=no"]
    try:
        status = subprocess.run(command, cwd=folder, capture_output=True, check=True, timeout=10)
    except (OSError, subprocess.SubprocessError):
        return "none", "unknown"
    lines = status.stdout.decode(errors="replace").splitlines()
    commit = next(line.split()[-1] for line in lines if line.startswith("# branch.oid"))
    return commit, str(any(not line.startswith("#") for line in lines)).lower()


def _installed_commit() -> str:
    """pip notes the commit of a package that it installs from a git URL."""
    try:
        origin = json.loads(metadata.distribution("kexp").read_text("direct_url.json") or "{}")
    except metadata.PackageNotFoundError:
        return "none"
    return origin.get("vcs_info", {}).get("commit_id", "none")
