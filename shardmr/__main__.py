from shardmr.cli import main

main(prog_name="shardmr")
