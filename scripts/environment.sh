# Sourced by the other scripts. `use_python [EXTRAS]` sets $python, and makes or updates .venv unless KEXP_PYTHON is set.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

use_python() {
    export PYTHONPATH="$root${PYTHONPATH:+:$PYTHONPATH}"
    if [ -n "${KEXP_PYTHON:-}" ]; then
        python=$KEXP_PYTHON
        return
    fi
    python=$root/.venv/bin/python
    export PATH="$root/.venv/bin:$PATH"  # torch's extension builder looks for ninja there
    local extras=${1:-} stamp
    stamp="$root/.venv/installed-$extras-$(cat "$root/pyproject.toml" "$root/scripts/constraints.txt" | cksum | cut -d' ' -f1)"
    [ -e "$stamp" ] && return
    echo "Installing kexp${extras:+[$extras]} into $root/.venv, which takes a few minutes the first time." >&2
    if ! "$python" -m pip --version >/dev/null 2>&1; then
        if ! python3 -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
            echo "error: kexp needs python3 to be Python 3.11 or later; or name a ready environment in KEXP_PYTHON." >&2
            exit 1
        fi
        python3 -m venv "$root/.venv"
    fi
    (cd "$root" && "$python" -m pip install --quiet --no-compile --constraint scripts/constraints.txt --editable ".${extras:+[$extras]}") >&2
    # pip would compile on one core, and the packages' own tests too. Like pip, ignore files for another Python.
    (cd "$root" && "$python" -m compileall -qq -j 0 -x /tests/ .venv/lib kexp) >/dev/null 2>&1 || true
    touch "$stamp"
}
