"""A token's vector: the sum of its distinct `rows` of a table, each times its gate where there are gates."""

import torch
import torch.nn.functional as F
from torch import Tensor


def at_least_float32(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def look_up(rows: Tensor, table: Tensor) -> Tensor:
    """As `F.embedding`, whose backward on a CPU sums in the table's format: in bfloat16 1,000 ones make 256."""
    return F.embedding(rows, table if table.is_cuda else at_least_float32(table)).to(table.dtype)


def sum_by_lookup(table: Tensor, rows: Tensor, gates: Tensor | None) -> Tensor:
    weights = None if gates is None else at_least_float32(gates)
    return F.embedding_bag(rows, at_least_float32(table), mode="sum", per_sample_weights=weights)


def sum_by_product(table: Tensor, rows: Tensor, gates: Tensor | None) -> Tensor:
    """For a GPU, where the lookup's backward is slow: most tokens add to the same few rows."""
    table = F.pad(table, (0, 0, 0, -len(table) % 8))  # Tensor cores need aligned rows.
    weights = table.new_ones(rows.shape) if gates is None else gates
    return table.new_zeros(len(rows), len(table)).scatter_(1, rows.long(), weights) @ table
