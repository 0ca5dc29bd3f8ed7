"""Takes samples out of stored shards for good.

`takedown` finds them, and records tombstones. `rewrite` is the task for one shard, and `traces` clears up around the shards.
Each step can be done twice, so after a kill the same call finishes the work.
"""
