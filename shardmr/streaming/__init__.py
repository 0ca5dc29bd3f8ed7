"""Iterates a dataset in this process, with threads, children or Dask tasks working ahead."""
