"""One no-op task on a stock `LocalCluster` with its dashboard."""

from distributed import Client, LocalCluster

if __name__ == "__main__":
    loopback = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "worker_dashboard_address": "127.0.0.1:0"}
    with LocalCluster(**loopback) as cluster, Client(cluster) as client:
        client.submit(int).result()
