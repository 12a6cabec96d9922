"""The sharded checkpoint format. Reading and writing it needs no DeepSpeed."""
