"""Rows that a Python caller holds. They are written to a file once, which is then read like any other."""
