# Workers as Slurm jobs, through dask-jobqueue:  shardmr resize raw/ -o small/ --cluster cluster/slurm.yaml
# The scheduler lives in the submitting process, which the compute nodes must be able to reach.
class: dask_jobqueue.SLURMCluster
# TLS with your key, and a token for the dashboard. The nodes must share your home, or the file that SHARDMR_KEY names.
private: true
options:
  cores: 16
  processes: 4
  memory: 32GB
  walltime: "04:00:00"
  job_name: shardmr-worker
  log_directory: slurm-logs
  # A worker leaves before its time is up. Once all of a batch job's have, another is submitted.
  worker_extra_args: [--lifetime, 230m, --lifetime-stagger, 5m]
  scheduler_options:
    dashboard_address: 127.0.0.1:8787
  # queue: cpu
  # interface: ib0
  # For GPU workers, use processes: 1, add --resources GPU=4 above, and:
  # job_extra_directives: ["--gres=gpu:4"]
adapt:
  minimum_jobs: 1
  maximum_jobs: 8
