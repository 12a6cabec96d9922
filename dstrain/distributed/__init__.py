"""The ranks of a job as processes: launch, rendezvous, communication, signals and failure handling.

Start at `launch.run_job`, which runs a function on every rank and passes it a `Ranks`. A rank's device,
memory allocator and console are also set up here. Sharding belongs in `dstrain.engine`.
"""
