"""The op that downloads URLs."""
