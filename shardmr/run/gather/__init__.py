"""Work whose results come back to the caller, and are not written as shards: maps, reductions, commands and checks."""
