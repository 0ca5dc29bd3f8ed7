"""Finds, reads and publishes files in any store, and keeps the records that describe them."""
