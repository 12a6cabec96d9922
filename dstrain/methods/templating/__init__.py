"""Work out from any Jinja chat template what a model reads before each assistant turn, and what it writes."""
