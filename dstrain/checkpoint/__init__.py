"""The sharded checkpoint format, and its reader and writer, which need no DeepSpeed.

A checkpoint is a folder with a `rank-NNNNN.safetensors` for each rank, `extras.safetensors` and
`manifest.json`. When to save, what to keep and where to resume are decided in `dstrain.runs`.
"""
