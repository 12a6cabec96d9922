"""The `diffusion` method (diffusive adaptation): a masked LM learns to write by unmasking, step by step."""
