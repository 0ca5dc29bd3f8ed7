"""Moves batches to the GPU, and transforms them there."""
