"""Submitting and requeueing Slurm jobs: their resources, their sbatch script and the time-limit signal.

How the tasks of a running job find each other is in `dstrain.distributed.slurm`.
"""
