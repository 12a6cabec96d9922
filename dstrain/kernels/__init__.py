"""Fast tensor operations that know nothing of models: fused losses, masking, random numbers and matmuls.

An operation with a Triton kernel keeps it in `<name>_triton.py`, which is imported only when it is needed.
Its own module has `launch` (runs the kernel), `eager` (the same in plain PyTorch, for the CPU and as the
fallback) and `self_check` (compares the two).
"""
