"""`Dataset.loader`: computes the order of an epoch, reads those samples, and makes batches of them."""
