"""Runs what the planner has made: jobs, exchanges, loops, and the passes that compute columns."""
