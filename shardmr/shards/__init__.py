"""The tar format, compression, sample grouping and codecs. Nothing here opens a shard."""
