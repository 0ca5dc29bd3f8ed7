#!/usr/bin/env bash
# A job array, for sites that allow no scheduler process. Each task writes its share into one folder.
#
#   sbatch --array 0-99 --cpus-per-task 8 cluster/array.sbatch 100 shardmr resize raw/ -o small/
#
# The first argument is the number of tasks. It stays the same when you submit again those that `shardmr status small/` names.
# The command gets `--task I/N` at its end. A script of your own then writes `dataset.split(N)[I]`.
#SBATCH --job-name=shardmr
#SBATCH --ntasks=1
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

tasks=$1
shift
export SHARDMR_CLUSTER=inline
exec "$@" --task "$SLURM_ARRAY_TASK_ID/$tasks"
