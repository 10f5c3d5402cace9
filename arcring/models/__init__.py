"""The model families. The packages above know a model only through `family.Family`."""
