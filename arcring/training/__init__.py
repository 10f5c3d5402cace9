"""Sharded training: batches, the step, optimizers, the loop and evaluation."""
