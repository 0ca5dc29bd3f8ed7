"""`shardmr.train`: runs a training function on several ranks, and restarts it from its checkpoint."""
