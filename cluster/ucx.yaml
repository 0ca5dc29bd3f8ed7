# Slurm's workers on an RDMA network (InfiniBand or RoCE), through UCX. Every host needs the extras slurm and ucx.
# UCX has no TLS, so THIS CLUSTER IS NOT PRIVATE: whoever can reach the interface can run code on it as you.
class: dask_jobqueue.SLURMCluster
options:
  protocol: ucx://
  interface: ib0
  cores: 16
  processes: 4
  memory: 32GB
  walltime: "04:00:00"
  job_name: shardmr-worker
  log_directory: slurm-logs
  worker_extra_args: [--lifetime, 230m, --lifetime-stagger, 5m]
  scheduler_options:
    dashboard_address: 127.0.0.1:8787
adapt:
  minimum_jobs: 1
  maximum_jobs: 8
dask:
  distributed:
    scheduler:
      preload: [shardmr.cluster.security] # a token for the dashboard
