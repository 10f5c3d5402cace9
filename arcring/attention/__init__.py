"""Exact ring attention over packed sequences of any lengths. See docs/ring-attention.md."""

from arcring.attention.api import ring_attention
from arcring.attention.layout import Layout, plan_layouts, split_ranges

__all__ = ["Layout", "plan_layouts", "ring_attention", "split_ranges"]
