"""Where samples come from: shards, files, tables and memory."""
