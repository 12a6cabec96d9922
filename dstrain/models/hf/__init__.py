"""Hugging Face's formats: the Hub, configs, weight files, exports, and the table of model types."""
