"""The features that task networks read. They are the same for every task, and no checkpoint depends on them."""
