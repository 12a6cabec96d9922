"""The Python functions behind the commands. docs/python.md is generated from their docstrings."""
