#!/usr/bin/env bash
# Make .venv in the checkout and install arcring into it at the tested versions.
# Usage: launch/install.sh [EXTRAS], as in `launch/install.sh dev`. PYTHON names the interpreter (3.11 or later).
# TORCH_INDEX_URL names the package index for torch. The default is pip's. A GPU that needs the build for CUDA 12.6
# gets it only from there: set it to the CUDA 12.6 index that PyTorch's "Get Started" page gives.
set -euo pipefail
cd "$(dirname "$0")/.."

# The default build of torch is for CUDA 13, which needs driver 580 and compute capability 7.5. The one for CUDA 12.6
# needs driver 525 and capability 5.0. Old drivers cannot tell the capability.
query() { nvidia-smi --query-gpu="$1" --format=csv,noheader 2> /dev/null | grep -E '^[0-9]+\.' | sort -V | head -n 1; }
driver=$(query driver_version || true)
capability=$(query compute_cap | tr -d . || true)
torch=$(grep '^torch==' launch/constraints.txt) index=${TORCH_INDEX_URL:-} build=
if [ -n "$driver" ]; then
    if ((${driver%%.*} < 525 || ${capability:-75} < 50)); then
        echo "warning: no supported torch runs on this GPU with driver $driver, so arcring will use the CPU." \
            "It needs driver 525 or later, and compute capability 5.0 or later." >&2
    elif ((${driver%%.*} < 580 && ${capability:-75} >= 100)); then
        echo "warning: torch needs driver 580 or later for this GPU, not $driver. Until then arcring uses the CPU." >&2
    elif ((${driver%%.*} < 580 || ${capability:-75} < 75)); then
        build=+cu126
        if [ -z "$index" ] && ! compgen -G ".venv/lib*/*/site-packages/${torch/==/-}$build.dist-info" > /dev/null; then
            echo "warning: this GPU with driver $driver needs torch's build for CUDA 12.6, not pip's default." \
                "To get it, set TORCH_INDEX_URL to the CUDA 12.6 index that PyTorch's \"Get Started\" page gives, and" \
                "run launch/install.sh again. Until then arcring cannot use the GPU." >&2
        fi
    fi
fi

target=".${1:+[$1]}"
stamp=".venv/installed-${1:-core}"
wanted=$(pwd; cat pyproject.toml launch/constraints.txt; echo "${index:+$index$build}")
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
install() { .venv/bin/python -m pip install --quiet "$@"; }
if [ -n "$index" ]; then
    # Naming the build replaces a torch of the same version that cannot use the GPU.
    torch+=$build
    echo "Installing $torch from $index"
    if ! install --index-url "$index" "$torch"; then
        echo "warning: could not get $torch from $index, so pip's default build is installed, which may not" \
            "be able to use the GPU (driver ${driver:-none}). Run this again when that index is reachable, or" \
            "correct TORCH_INDEX_URL, or upgrade the driver to 580." >&2
        wanted=unfinished
    fi
fi
install --constraint launch/constraints.txt torch
install --constraint launch/constraints.txt --editable "$target"
printf '%s\n' "$wanted" > "$stamp"
