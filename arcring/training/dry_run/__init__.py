"""`--dry-run`: the plan of a run and what it will cost, from a few real steps. Nothing is written."""

from arcring.training.dry_run.plan import print_plan

__all__ = ["print_plan"]
