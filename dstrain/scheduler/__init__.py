"""Slurm jobs: what they ask for, their sbatch script, and requeueing before the time limit."""
