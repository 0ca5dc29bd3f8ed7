"""Runs a pipeline in the caller's process, as a chain of generators."""
