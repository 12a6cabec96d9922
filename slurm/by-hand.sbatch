#!/bin/bash
# Copy this, edit it, and run: sbatch by-hand.sbatch CONFIG [section.key=value]...
#SBATCH --job-name=dstrain
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=4
#SBATCH --time=24:00:00
#SBATCH --signal=USR2@300
#SBATCH --requeue
#SBATCH --open-mode=append

# Load modules and activate dstrain's environment here. Under --export=NONE, set HF_HOME and the like too.

export DSTRAIN_SIGNAL_LEAD=300 # as in --signal
export TRITON_CACHE_DIR="$(mktemp -u /tmp/dstrain-triton-XXXXXXXXXX)"

trap : TERM # stay while the ranks save
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" --kill-on-bad-exit=1 --export=ALL dstrain train "$@"
