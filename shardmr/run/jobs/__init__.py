"""A job that writes shards or tables: planning it, running it and watching it."""
