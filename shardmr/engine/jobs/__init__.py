"""Whole pieces of work: plan, run and watch a job that writes shards, or reduce or verify a dataset."""
