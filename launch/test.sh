#!/usr/bin/env bash
# Install with the development tools and run the tests. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
launch/install.sh dev
PATH="$PWD/.venv/bin:$PATH" exec python -m pytest --numprocesses 2 --dist loadfile "$@"
