#!/bin/bash
# Usage: sbatch train.sbatch train.py [ARGUMENT...]
# fr-agent must be in the job's environment. FR_AGENT_* variables reach it through sbatch.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --open-mode=append
set -euo pipefail

# Slurm's name for a node need not resolve.
address=$(sinfo --noheader --Node --nodes="$SLURMD_NODENAME" --format=%o | sort -u)

srun fr-agent run -- torchrun \
    --nnodes "$SLURM_JOB_NUM_NODES" --nproc-per-node "${SLURM_GPUS_ON_NODE:-1}" \
    --rdzv-backend c10d --rdzv-endpoint "$address:29500" --rdzv-id "$SLURM_JOB_ID" "$@"
