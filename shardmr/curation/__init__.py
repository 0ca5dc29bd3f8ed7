"""The ops that build a dataset from the web: downloading, and finding near duplicates."""
