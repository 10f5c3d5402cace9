#!/usr/bin/env bash
# Check arcring on this machine's GPUs: offline, from the checkout, in under ten minutes.
#
#   launch/gpu-check.sh                  every check; exits 1 if any fails
#   launch/gpu-check.sh --device cpu     a rehearsal at toy size
#   PYTHON=/opt/venv/bin/python launch/gpu-check.sh --only gpu-20 kernels
#
# If the GPU's machine has only torch, numpy and safetensors, run `launch/gpu-check.sh --fetch` on one with a network.
# That puts the other packages in build/gpu-check. Copy that folder along with the checkout. Transformers needs compiled
# packages, so if the two machines differ, add pip's flags, as in `--fetch --python-version 3.12`.
set -euo pipefail

python=${PYTHON:-python}
if ! command -v "$python" >/dev/null; then
    echo "gpu-check: there is no '$python'. Set PYTHON to a Python 3.11 or later that has torch." >&2
    exit 2
fi

checkout=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
fetched=$checkout/build/gpu-check
if [[ ${1:-} == --fetch ]]; then
    fetch=("$python" -m pip install --quiet --no-compile --only-binary :all: --no-warn-conflicts --target "$fetched"
        --constraint "$checkout/launch/constraints.txt" "${@:2}")
    rm -rf "$fetched"
    "${fetch[@]}" einops psutil transformers tyro
    rm -rf "${fetched:?}"/{bin,numpy*}  # The machine keeps its own numpy.
    "${fetch[@]}" --no-deps accelerate arckit peft  # Their dependencies would bring torch.
    exit
fi
if [[ -d $fetched ]]; then
    PYTHONPATH=${PYTHONPATH:+$PYTHONPATH:}$fetched
fi
export PYTHONPATH=$checkout${PYTHONPATH:+:$PYTHONPATH}

"$python" - <<'PYTHON'
import sys
from importlib.util import find_spec

missing = [name for name in "torch numpy einops tqdm tyro typeguard safetensors arckit".split() if find_spec(name) is None]
if sys.version_info < (3, 11):
    problem = "is older than Python 3.11. Set PYTHON to a newer one."
elif missing:
    problem = "lacks {0}. Install them with: {1} -m pip install {0}".format(" ".join(missing), sys.executable)
    problem += "\nWithout a network, see --fetch at the top of launch/gpu-check.sh."
else:
    sys.exit(0)
print("gpu-check:", sys.executable, problem, file=sys.stderr)
sys.exit(2)
PYTHON

exec "$python" -m arcring.bench.gpu_check "$@"
