"""ARC without a model and without torch: tasks, the files that hold them, splits, submissions and scores."""
