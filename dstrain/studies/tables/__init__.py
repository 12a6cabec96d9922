"""Scores by the settings that differ, with intervals and tests, for `dstrain compare`."""
