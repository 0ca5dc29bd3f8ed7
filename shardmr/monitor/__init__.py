"""Shows how work is going: progress, status, the dashboard page and profiles."""
