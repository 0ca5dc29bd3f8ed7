#!/usr/bin/env bash
# A whole job in one allocation: a scheduler, a worker on each node, and your command.
#
#   sbatch --nodes 4 --cpus-per-task 32 cluster/job.sbatch python jobs/resize_images.py raw/ small/
#
# Requeued after pre-emption, a lost node or the time limit, it starts over, and the job resumes.
# The cluster admits only you. The nodes must share your home, or the key file that SHARDMR_KEY names.
#SBATCH --job-name=shardmr
#SBATCH --ntasks-per-node=1
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@60
set -euo pipefail
chmod go-r "/proc/$$/fd/1" || true # the log will have the dashboard's token

host=${SHARDMR_HOST:-$(hostname)}
export SHARDMR_CLUSTER=$PWD/scheduler-$SLURM_JOB_ID-${SLURM_RESTART_COUNT:-0}.json
trap 'kill $(jobs -p) 2>/dev/null || true; rm -f "$SHARDMR_CLUSTER"' EXIT
trap 'scontrol requeue "$SLURM_JOB_ID"; exit' USR1

shardmr private -- dask scheduler --host "$host" --port 0 --dashboard-address "$host:0" --scheduler-file "$SHARDMR_CLUSTER" &
cpus=${SLURM_CPUS_PER_TASK:-1}
shardmr private -- srun --cpus-per-task "$cpus" dask worker --scheduler-file "$SHARDMR_CLUSTER" --nworkers "$cpus" \
    --nthreads 1 ${SHARDMR_HOST:+--host "$host"} --dashboard-address 127.0.0.1:0 &

# In the background, so that the traps run at once.
shardmr private -- "$@" &
wait $!
