"""Columns, and the subsets that they choose without copying a sample."""
