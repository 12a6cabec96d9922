"""A parser for each file format. Each yields rows of named values, without interpreting the names."""
