"""A bundle: a folder of generated code, with a manifest that says what it is for and hashes its files."""

import hashlib
import json
from pathlib import Path
from typing import Any

FORMAT = 3  # also the version of `abi`
MANIFEST = "manifest.json"


class BundleError(Exception):
    """The bundle is missing, damaged or of the wrong kind, or cannot be applied to this model."""


def file_hash(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


def read_manifest(folder: Path, kind: str) -> dict[str, Any]:
    """Return the manifest, after checking the hash of every file that it lists."""
    try:
        manifest = json.loads((folder / MANIFEST).read_text(encoding="utf-8-sig"))
        if manifest["format"] > FORMAT:
            raise BundleError(f"{folder} has bundle format {manifest['format']}; upgrade kexp, which reads {FORMAT}.")
        if manifest["kind"] != kind:
            raise BundleError(f"{folder} is a bundle of kind {manifest['kind']!r}, not {kind!r}.")
        for name, sha256 in manifest["files"].items():
            if file_hash(folder / name) != sha256:
                raise BundleError(f"{folder} is damaged: {name} has changed since it was validated.")
    except OSError as error:
        raise BundleError(f"{folder} is not a whole bundle: {error.filename}: {error.strerror}.") from None
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise BundleError(f"{folder} is damaged: {MANIFEST} cannot be read ({error!r}).") from None
    return manifest
