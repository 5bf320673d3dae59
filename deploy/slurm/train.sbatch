#!/bin/bash
# Usage: sbatch train.sbatch train.py [ARGUMENT...]
# A daemon on each node for the length of the job, and `watch` on the first. It needs no root.
# The ports are fixed, so the nodes are exclusive. Submit it from a directory that all nodes share.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
set -euo pipefail

export EVIDENCE="$PWD/fr-agent-$SLURM_JOB_ID"
export FR_AGENT_TOKEN_FILE="$EVIDENCE/token"
mkdir -p "$EVIDENCE"
(umask 077 && head -c 32 /dev/urandom | base64 >"$FR_AGENT_TOKEN_FILE")

on_node() {
    local sockets daemon status=0
    sockets=$(mktemp -d /tmp/fr-agent.XXXXXX) # short and local, as a unix socket needs
    export FR_AGENT_SOCKET="$sockets/agent.sock"
    # Training does not wait for the daemon: the hook connects when it is there.
    fr-agent serve --state-dir "$EVIDENCE/$SLURMD_NODENAME" \
        --metrics-address 0.0.0.0:9477 --query-address 0.0.0.0:9479 &
    daemon=$!
    torchrun --nnodes "$SLURM_JOB_NUM_NODES" --nproc-per-node "${SLURM_GPUS_ON_NODE:-1}" \
        --rdzv-backend c10d --rdzv-endpoint "$FIRST_NODE:29500" --rdzv-id "$SLURM_JOB_ID" \
        "$@" || status=$?
    sleep 5 # so that `watch` sees how the job ended
    kill "$daemon" && wait "$daemon"
    rm -rf "$sockets"
    return "$status"
}
export FIRST_NODE="$SLURMD_NODENAME"

fr-agent watch --agents "$SLURM_JOB_NODELIST" --state-dir "$EVIDENCE/watch" \
    --metrics-address 0.0.0.0:9480 --page-address off &
watch=$!
trap 'kill "$watch" && wait "$watch" || true' EXIT

srun bash -c "$(declare -f on_node)"'; on_node "$@"' on_node "$@"
