"""Runs work as Dask tasks. Its layers, from the top: `jobs`, `exchange`, `tasks`, `cluster` and `processes`."""
