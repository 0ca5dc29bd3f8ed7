"""Where shards live: stores, patterns, atomic publishing, commit records and caches. The home of fsspec."""
