"""Metrics, few-shot prompts, rank classification and score summaries, for `evaluate` and validation."""
