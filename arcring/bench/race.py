"""Earlier names of `results` and `timing`."""

from arcring.bench.results import Result as Figure
from arcring.bench.results import agreement, mean, ratio
from arcring.bench.timing import OURS
from arcring.bench.timing import Timings as Laps
from arcring.bench.timing import Variant as Contender
from arcring.bench.timing import time_variants as race

__all__ = ["OURS", "Contender", "Figure", "Laps", "agreement", "mean", "race", "ratio"]
