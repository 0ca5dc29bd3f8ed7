"""Feed training: the schedule, the loader and what follows it. The home of torch."""
