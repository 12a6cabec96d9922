"""Measure a config's real steps: their speed, their memory and where their time goes."""
