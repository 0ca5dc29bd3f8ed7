"""Moves samples between shards, for shuffling, sorting, grouping and joining."""
