"""The `export` command on the terminal."""

import shlex
from typing import Any

from kexp.cli.console import say, show_links
from kexp.workflows.export import ExportConfig, export

USES = {"model": "handle = {}.apply(model)", "op": "kernel = {}.load()"}


def run_export(config: ExportConfig) -> dict[str, Any]:
    outcome = export(config)
    result = outcome.result
    say(f"Exported the {result['kind']} of run {result['exports']}. It depends on {', '.join(result['requires'])}.")
    say(f"\n    pip install {shlex.quote(result['wheel'])}\n")
    say(f"    import {result['module']}\n    {USES[result['kind']].format(result['module'])}")
    if result["operator"]:
        say(f"\nThe import also registers {result['operator']}.")
    show_links(outcome.run, "\n")
    return result
