"""The settings of a run, and how defaults, a saved run, a file and flags combine into them."""
