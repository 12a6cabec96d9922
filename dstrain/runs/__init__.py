"""Everything that a run keeps on disk, and the rules for it.

This covers the run folder's layout and lock, when checkpoints are saved and deleted, which one a run resumes
from, the metrics logs, and the export of a model. The checkpoint format is in `dstrain.checkpoint`.
"""
