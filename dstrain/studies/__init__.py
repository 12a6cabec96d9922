"""Comparisons of finished or running runs: their logged history, and the HTML page of `dstrain report`."""
