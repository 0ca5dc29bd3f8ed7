"""Looking at data: grids of samples, summaries of columns, and the browser."""
