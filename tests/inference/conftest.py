import json
import subprocess
import sys

import pytest

from tests.inference.trained import swap_task

FLAGS = """--config tiny --decoder-layers 1 --max-side 4 --task-embedding --neighbours --query-in encoder
--context-pairs 0 --recolour-rate 0 --null-task-rate 0.1 --lr-schedule constant --ema-decay 0.8 --dropout 0.02
--optimizer muon --lr 1e-2 --steps 80 --batch-size 16 --save-freq 0 --eval-freq 0 --test-epochs 0
--device cpu --threads 1"""


@pytest.fixture(scope="session")
def run(tmp_path_factory):
    """A run folder whose model has learnt to swap colours 1 and 2, and to swap 3 and 4."""
    folder = tmp_path_factory.mktemp("solving")
    tasks = folder / "tasks.json"
    # Copies of a task share its row, and make an epoch as long as a batch.
    tasks.write_text(json.dumps({f"known{n}": swap_task(1 + n % 2 * 2, 2 + n % 2 * 2, seed=n % 2) for n in range(16)}))
    (folder / "other.json").write_text(json.dumps({"other": swap_task(1, 3, seed=99)}))
    data = ["--train-data", tasks, "--eval-data", folder / "other.json", "--out-dir", folder / "run"]
    subprocess.run([sys.executable, "-m", "arcring.train", *FLAGS.split(), *data], check=True, timeout=300)
    return folder / "run"
