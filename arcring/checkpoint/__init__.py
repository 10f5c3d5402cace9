"""Checkpoints of named tensors and a JSON state: saving, recovery, the run folder's lock, and exports."""

from arcring.checkpoint.export import write_export
from arcring.checkpoint.lease import Lease
from arcring.checkpoint.reading import Checkpoint, CheckpointVanished
from arcring.checkpoint.recovery import open_checkpoint, recover
from arcring.checkpoint.writing import Saver

__all__ = ["Checkpoint", "CheckpointVanished", "Lease", "Saver", "open_checkpoint", "recover", "write_export"]
