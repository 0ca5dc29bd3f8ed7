# A scheduler on the first host and workers on the rest, over SSH. All need shardmr at the same path as here.
class: distributed.SSHCluster
# TLS with your key, and a token for the dashboard. Unless the hosts share your home, copy ~/.config/shardmr/key.pem to each.
private: true
options:
  hosts: [head, node1, node2]
  worker_options:
    n_workers: 8
    nthreads: 1
