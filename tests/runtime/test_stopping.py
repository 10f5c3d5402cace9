import threading
import time
from contextlib import suppress

import pytest
import torch

from arcring.runtime.stopping import Reason, Stopped, StopSignal, Watcher
from arcring.runtime.world import World


@pytest.mark.parametrize("update_fails", [False, True])
def test_a_stop_rescues_the_state_unless_an_update_has_failed_half_way(monkeypatch, update_fails):
    monkeypatch.setattr("arcring.runtime.stopping.SECONDS_BETWEEN_ROUNDS", 0.01)
    stop_signal, rescued = StopSignal(), threading.Event()
    watcher = Watcher(World(torch.device("cpu")), stop_signal, grace=0)

    def work():
        with suppress(MemoryError), watcher.uninterrupted():
            stop_signal.signalled = Reason.PREEMPTION
            time.sleep(0.1)
            assert not rescued.is_set()
            if update_fails:
                raise MemoryError
        rescued.wait(1 if update_fails else 60)  # An error takes time to unwind, as when data workers are ended.
        raise MemoryError if update_fails else Stopped(Reason.PREEMPTION)

    with pytest.raises(MemoryError if update_fails else Stopped):
        watcher.run_in_thread(work, rescued.set)
    assert rescued.is_set() != update_fails
