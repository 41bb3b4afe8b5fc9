#!/usr/bin/env bash
# A sweep over several nodes: sbatch scripts/slurm.sh --shapes 8192,16384 --out run.json
# Arguments go to agg sweep. Submit it with agg's environment active, from a folder that all nodes see.
#SBATCH --job-name=agg
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --time=00:20:00
set -euo pipefail

if [[ -z ${SLURM_JOB_ID:-} ]]; then
    echo "agg: this is a batch script. Submit it with: sbatch $0 --shapes 8192 --out run.json" >&2
    exit 2
fi
nodes=$(scontrol show hostnames "$SLURM_JOB_NODELIST")
# A port that follows the job, so that two jobs on one node do not meet.
port=$((20000 + SLURM_JOB_ID % 10000))
exec srun --ntasks-per-node=1 --cpu-bind=none --kill-on-bad-exit --wait=0 \
    "${AGG_PYTHON:-python}" -m torch.distributed.run \
    --nnodes "$SLURM_JOB_NUM_NODES" --nproc-per-node "${SLURM_GPUS_ON_NODE:-gpu}" \
    --rdzv-backend c10d --rdzv-endpoint "${nodes%%$'\n'*}:$port" --rdzv-id "$SLURM_JOB_ID" \
    -m agg sweep "$@"
