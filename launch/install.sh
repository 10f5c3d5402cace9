#!/usr/bin/env bash
# Make .venv in the checkout and install arcring into it at the tested versions.
# Usage: launch/install.sh [EXTRAS], as in `launch/install.sh dev`. PYTHON names the interpreter (3.11 or later).
set -euo pipefail
cd "$(dirname "$0")/.."

target=".${1:+[$1]}"
stamp=".venv/installed-${1:-core}"
wanted=$(pwd; cat pyproject.toml launch/constraints.txt)
if [ -f "$stamp" ] && [ "$(cat "$stamp")" = "$wanted" ]; then
    exit 0
fi

python=${PYTHON:-python3}
if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
    echo "arcring needs Python 3.11 or later. Set PYTHON to such an interpreter." >&2
    exit 2
fi
echo "Installing arcring into .venv"
"$python" -m venv .venv
.venv/bin/python -m pip install --quiet --constraint launch/constraints.txt torch
.venv/bin/python -m pip install --quiet --constraint launch/constraints.txt --editable "$target"
printf '%s\n' "$wanted" > "$stamp"
