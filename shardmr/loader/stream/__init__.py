"""The stream: one endless sequence, made of lanes that each read whole shards. docs/architecture.md has the method."""
