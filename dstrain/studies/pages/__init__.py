"""The HTML page of `dstrain report`: curves, scores, samples and settings."""
