"""The schema of a config as pydantic classes, and the loading of YAML files and overrides into it."""
