"""LoRA and bottleneck adapters: add, save, load and swap them."""
