"""Turns a dataset's ops and a terminal's needs into stages. Nothing here reads or writes data."""
