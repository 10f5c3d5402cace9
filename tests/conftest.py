import pytest
import torch
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=50, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def keep_denormals():
    """A trainer or a runner makes its thread flush them, and hypothesis then refuses to draw floats."""
    torch.set_flush_denormal(False)
