"""Optimizers, averaged weights and learning-rate schedules, for training and for adaptation."""
