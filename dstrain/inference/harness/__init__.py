"""lm-evaluation-harness on dstrain's models. Rank 0 runs the harness, and all ranks answer its requests."""
