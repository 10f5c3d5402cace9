"""Plain modules over packed tokens. They are handed their attention functions and know nothing of ranks."""
