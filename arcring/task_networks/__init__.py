"""Small, sparse networks that are trained on one task's demonstrations alone. No checkpoint depends on them."""

from arcring.task_networks.answering import answer_tasks

__all__ = ["answer_tasks"]
