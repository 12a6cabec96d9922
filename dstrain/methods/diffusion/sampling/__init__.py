"""The sampler of canvas and block models, which also fills in gaps."""
