"""Connects to a Dask cluster or starts one, and runs calls on it."""
