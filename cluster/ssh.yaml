# A scheduler on the first host and workers on the rest, over SSH. All need shardmr at the same path as here.
class: distributed.SSHCluster
options:
  hosts: [head, node1, node2]
  worker_options:
    n_workers: 8
    nthreads: 1
