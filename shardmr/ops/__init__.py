"""The ops of a dataset as frozen records, and the interpreter that runs them on samples."""
