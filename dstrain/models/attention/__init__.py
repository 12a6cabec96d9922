"""Attention over packed examples: its patterns, and the kernels that run them."""
