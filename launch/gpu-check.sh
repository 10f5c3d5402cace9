#!/usr/bin/env bash
# Check arcring on this machine's GPUs: offline, from the checkout, in under eight minutes.
#
#   launch/gpu-check.sh                  every check; exits 1 if any fails
#   launch/gpu-check.sh --device cpu     a rehearsal at toy size
#   PYTHON=/opt/venv/bin/python launch/gpu-check.sh --only kernels resume
set -euo pipefail

python=${PYTHON:-python}
if ! command -v "$python" >/dev/null; then
    echo "gpu-check: there is no '$python'. Set PYTHON to a Python 3.11 or later that has torch." >&2
    exit 2
fi

"$python" - <<'PYTHON'
import sys
from importlib.util import find_spec

missing = [name for name in "torch numpy einops tqdm tyro safetensors arckit".split() if find_spec(name) is None]
if sys.version_info < (3, 11):
    problem = "is older than Python 3.11. Set PYTHON to a newer one."
elif missing:
    problem = "lacks {0}. Install them with: {1} -m pip install {0}".format(" ".join(missing), sys.executable)
else:
    sys.exit(0)
print("gpu-check:", sys.executable, problem, file=sys.stderr)
sys.exit(2)
PYTHON

checkout=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
export PYTHONPATH=$checkout${PYTHONPATH:+:$PYTHONPATH}
exec "$python" -m arcring.bench.gpu_check "$@"
