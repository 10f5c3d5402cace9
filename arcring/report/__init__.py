"""The HTML report: Python reads and condenses run folders, and the scripts in `assets` draw them."""
