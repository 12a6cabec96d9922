"""The data pipeline, from users' files to each step's micro-batches.

`formats` parses files into rows, `rows` turns rows into examples, and `cache` stores them as tokens. The
modules here find the files, limit lengths, and sample, order and pack the examples.
"""
