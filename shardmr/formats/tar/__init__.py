"""Reads and writes the tar format, and groups its members into samples."""
