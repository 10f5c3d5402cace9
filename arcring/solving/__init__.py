"""Solving new tasks with a trained model, which may first adapt to them: the command and the Python class."""
