"""python -m arcring.bench.gpu_check.kernels DEVICE: a ring of 4 in one process, against dense float64 attention.

It is a program of its own because a faulty CUDA kernel ruins its process.
"""

import sys
from itertools import product

import torch

from arcring.attention.check import TOLERANCE, check_kernels, ring_error
from arcring.attention.kernels import candidates
from arcring.runtime.device import compute_dtype


def main(name: str) -> None:
    device = torch.empty(0, device=name).device
    dtypes, head_dims = [torch.float32], [32]
    if device.type == "cuda":
        dtypes += {torch.float16, compute_dtype("auto", device)} - {torch.float32}
        head_dims += [20, 64]
    faults, worst, kernels = [], 0.0, set()
    for dtype, head_dim in product(dtypes, head_dims):
        best, used = candidates(device, dtype, head_dim)[0].name, check_kernels(device, dtype, head_dim)
        kernels.add(used)
        if used != best:
            faults.append(f"{best} was dropped for {dtype} heads of {head_dim}")
        for kind in "contiguous", "zigzag", "balanced":
            error = ring_error(device, dtype, ring_size=4, kind=kind, head_dim=head_dim)
            print(f"{used}, {dtype}, heads of {head_dim}, {kind}: {error:.2g}", flush=True)
            worst = max(worst, error / TOLERANCE[dtype])
            if not error <= TOLERANCE[dtype]:
                faults.append(f"{used} is off by {error:.2g} for {dtype} heads of {head_dim}, {kind}")
    if faults:
        sys.exit(f"{faults[0]} ({len(faults)} faults in all)")
    print(f"{', '.join(sorted(kernels))}: errors at most {worst:.2g} of the tolerance")


if __name__ == "__main__":
    main(sys.argv[1])
