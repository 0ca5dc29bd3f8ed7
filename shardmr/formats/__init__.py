"""The bytes of shards: tar, compression and codecs. Nothing here opens a file by its name."""
