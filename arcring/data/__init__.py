"""From ARC files to batches of tokens, and from answers to scores. Nothing here needs a process group."""
