"""Jobs: planning, the shard task, the pool and the cluster. The home of Dask."""
