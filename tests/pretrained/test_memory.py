"""No rank holds the whole model while it loads, trains or saves."""

import importlib
import sys
import threading
import time
from functools import partial

import psutil
import pytest
import torch

from tests.pretrained.models import save_model
from tests.runs.conftest import run, tiny  # noqa: F401
from tests.runs.jobs import launch


def record_growth(folder, rank):
    """Keep the peak of this rank's memory in a file, apart from mapped files and from what its imports take."""
    for name in ("peft", "transformers.models.llama.modeling_llama", "arcring.models.pretrained.family"):
        importlib.import_module(name)

    def held():
        memory = psutil.Process().memory_info()
        return memory.rss - memory.shared

    def watch(start):
        peak = 0
        while True:
            if (growth := held() - start) > peak:
                (folder / f"{rank}.new").write_text(str(peak := growth))
                (folder / f"{rank}.new").replace(folder / f"{rank}.peak")
            time.sleep(0.005)

    threading.Thread(target=watch, args=[held()], daemon=True).start()


def size(folder):
    return sum(path.stat().st_size for path in folder.iterdir())


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's count of mapped pages")
def test_lora_on_four_ranks_takes_less_than_the_weights_on_each(tiny, run, tmp_path):  # noqa: F811
    shape = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 17, "num_key_value_heads": 4}
    base = save_model(tmp_path / "base", "llama", torch.bfloat16, initializer_range=0.02, **shape)
    flags = ["--pretrained", base, "--lora-rank", 2, "--steps", 1, "--batch-size", 1, "--context-pairs", 0]
    launch(*tiny, *flags, "--out-dir", run, ranks=4, hooks=[partial(record_growth, tmp_path)])
    peaks = [int((tmp_path / f"{rank}.peak").read_text()) for rank in range(4)]
    assert size(base) / 4 < min(peaks) and max(peaks) < size(base), peaks
    assert size(run / "latest") < 0.05 * size(base)
