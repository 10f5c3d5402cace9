import logging
import signal

import pytest
import torch
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=50, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
torch.set_num_threads(1)
signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell starts a background job with it ignored.


@pytest.fixture(autouse=True)
def keep_denormals():
    """A trainer or a runner makes its thread flush them, and hypothesis then refuses to draw floats."""
    torch.set_flush_denormal(False)


@pytest.fixture(autouse=True)
def end_progress_lines():
    """A command that ran in this process would go on saying "still working" in the output of later tests."""
    yield
    for handler in logging.getLogger("arcring").handlers:
        handler.close()
