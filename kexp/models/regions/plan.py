"""Writes regions.json, which says which flat forward serves which module, and under which guards."""

import json
import re
from collections.abc import Mapping
from typing import Any

from kexp.models.regions.finding import route_of
from kexp.models.regions.forward import Forward
from kexp.models.regions.tracing import Trace
from kexp.runtime.facts import Route


class Plan:
    """The contents of regions.json. Modules whose forwards come out as the same text share one file."""

    def __init__(self) -> None:
        self.files: dict[str, str] = {}  # by text
        self._regions: dict[str, Any] = {}
        self._variants: dict[str, int] = {}  # by their JSON
        self._facts: dict[Route, str] = {}
        self._shared: dict[tuple[Route, Route], None] = {}

    def add(self, path: str, parameters: list[str], trace: Trace, forward: Forward, graphed: bool) -> None:
        prefix = route_of(path)
        facts = {(*prefix, *route): text for route, text in trace.facts.items()}
        if any(self._facts.get(route, text) != text for route, text in facts.items()):
            return  # the workload changed the model between two calls, and the first state is the one that is served
        self._facts |= facts
        self._shared |= dict.fromkeys(((*prefix, *left), (*prefix, *right)) for left, right in trace.shared)
        stem = re.sub(r"\W", "_", path, flags=re.ASCII)[-80:] or "model"
        file = self.files.setdefault(forward.text, f"forwards/{len(self.files):02}_{stem}.py")
        variant = {
            "file": file,
            "arguments": trace.arguments,
            "kernel_calls": forward.kernel_calls,
            **({"cuda_graph": True} if graphed else {}),
            "bound": forward.bound,
        }
        number = self._variants.setdefault(json.dumps(variant), len(self._variants))
        numbers = self._regions.setdefault(path, {"parameters": parameters, "variants": []})["variants"]
        if number not in numbers:
            numbers.append(number)

    def text(self, structure: Mapping[str, str], kernels: list[str]) -> str:
        """JSON with one entry a line."""
        parts = {
            "kernels": kernels,
            "regions": self._regions,
            "variants": list(map(json.loads, self._variants)),
            "structure": structure,
            "facts": list(self._facts.items()),
            "shared": list(self._shared),
        }
        blocks = []
        for name, part in parts.items():
            keyed = isinstance(part, Mapping)
            lines = (
                [json.dumps({key: part[key]})[1:-1] for key in part]
                if isinstance(part, Mapping)
                else map(json.dumps, part)
            )
            blocks.append(f'"{name}": {"{" if keyed else "["}\n  ' + ",\n  ".join(lines) + f"\n{'}' if keyed else ']'}")
        return "{\n" + ",\n".join(blocks) + "\n}\n"
