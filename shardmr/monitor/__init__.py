"""What a job shows of itself: progress, status and checks."""
