#!/usr/bin/env bash
# Install, train the demo preset through a ring of two CPU ranks, and print its score.
# Further flags go to arcring.train.
set -euo pipefail
cd "$(dirname "$0")/.."
launch/install.sh
OMP_NUM_THREADS=1 exec .venv/bin/torchrun --nproc-per-node 2 -m arcring.train \
    --config demo --device cpu --ring-size 2 --out-dir checkpoints/demo "$@"
