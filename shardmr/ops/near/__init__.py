"""The op that finds near duplicates."""
