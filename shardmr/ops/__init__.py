"""What a dataset is made of: a source of parts, and ops as frozen records."""
