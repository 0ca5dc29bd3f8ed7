"""The ops that act on the stream of samples, and not on each sample by itself."""
