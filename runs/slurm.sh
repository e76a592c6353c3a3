#!/usr/bin/env bash
# The speedrun as a Slurm job, on one node or several. From the checkout, which all nodes must see:
#   sbatch --nodes 2 --gpus-per-node 8 --time 4:00:00 runs/slurm.sh
# Ten minutes before its time is up it saves, and queues itself again. It takes the speedrun's settings.
#SBATCH --job-name=nanochat
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --requeue
#SBATCH --signal=B:USR1@600
#SBATCH --open-mode=append
set -uo pipefail
if [ -z "${SLURM_JOB_ID:-}" ] || [ ! -e runs/speedrun.sh ]; then
  echo "Submit this from the checkout: sbatch --gpus-per-node 8 --time 4:00:00 runs/slurm.sh" >&2
  exit 2
fi

first=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
export LAUNCHER="srun --ntasks-per-node=1 --cpus-per-task=$SLURM_CPUS_ON_NODE"
export RENDEZVOUS="--nnodes $SLURM_JOB_NUM_NODES --rdzv-backend c10d --rdzv-id $SLURM_JOB_ID \
--rdzv-endpoint ${MASTER_ADDR:-$first}:${MASTER_PORT:-$((20000 + SLURM_JOB_ID % 10000))}"

bash runs/speedrun.sh & speedrun=$!
# Slurm requeues a preempted job by itself, and must not get a cancelled one back. Both come as SIGTERM.
out_of_time=
trap 'out_of_time=1; kill -USR1 $speedrun' USR1
trap 'kill -USR1 $speedrun' TERM
while wait $speedrun; code=$?; kill -0 $speedrun 2>/dev/null; do :; done # a signal ends `wait` early

if [ -n "$out_of_time" ] && [ $code != 0 ]; then scontrol requeue "$SLURM_JOB_ID"; fi
exit $code
