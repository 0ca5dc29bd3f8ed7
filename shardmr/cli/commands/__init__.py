"""One module for each subcommand of `shardmr`."""
