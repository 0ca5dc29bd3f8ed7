"""Loops over a dataset: the streaming ops, and the threads, processes and tasks that overlap them."""
