#!/usr/bin/env bash
# A whole job in one allocation: a scheduler, a worker on each node, and your command.
#
#   sbatch --nodes 4 --cpus-per-task 32 cluster/job.sbatch python jobs/resize_images.py raw/ small/
#
# Requeued after pre-emption, a lost node or the time limit, it starts over, and the job resumes. If the scheduler or all the
# workers are killed, it fails. The cluster admits only you. The nodes must share your home, or the key file that SHARDMR_KEY names.
#SBATCH --job-name=shardmr
#SBATCH --ntasks-per-node=1
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@60
set -euo pipefail
chmod go-r "/proc/$$/fd/1" || true # the log will have the dashboard's token

host=${SHARDMR_HOST:-$(hostname)}
export SHARDMR_CLUSTER=$PWD/scheduler-$SLURM_JOB_ID-${SLURM_RESTART_COUNT:-0}.json
# The scheduler is frozen while the workers end, since each would log the other's end as an error.
stop() {
    kill -STOP "${scheduler:-}" 2>/dev/null || true
    kill "${command:-}" 2>/dev/null || true
    if kill "${workers:-}" 2>/dev/null; then wait "$workers" 2>/dev/null || true; fi
    kill -KILL "${scheduler:-}" 2>/dev/null && wait "$scheduler" 2>/dev/null || true
    rm -f "$SHARDMR_CLUSTER"
}
trap stop EXIT
trap 'scontrol requeue "$SLURM_JOB_ID"; exit' USR1

shardmr private -- dask scheduler --host "$host" --port 0 --dashboard-address "$host:0" --scheduler-file "$SHARDMR_CLUSTER" &
scheduler=$!
cpus=${SLURM_CPUS_PER_TASK:-1}
shardmr private -- srun --cpus-per-task "$cpus" dask worker --scheduler-file "$SHARDMR_CLUSTER" --nworkers "$cpus" \
    --nthreads 1 ${SHARDMR_HOST:+--host "$host"} --dashboard-address 127.0.0.1:0 &
workers=$!

# In the background, so that the traps run at once.
shardmr private -- "$@" &
command=$!
while kill -0 "$command" 2>/dev/null; do
    if ! { kill -0 "$scheduler" && kill -0 "$workers"; } 2>/dev/null; then
        echo "The scheduler or the workers have ended, so the job cannot go on. Submit it again to resume it." >&2
        exit 1
    fi
    sleep 1
done
wait "$command"
