"""A run for each combination of settings and each seed, for `dstrain sweep`."""
