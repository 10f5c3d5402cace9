"""`python -m arcring` equals `arcring`."""

from arcring.cli import main

if __name__ == "__main__":
    main()
