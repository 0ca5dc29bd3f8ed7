"""Small helpers for every other package."""
