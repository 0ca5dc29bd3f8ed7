# DATA=/path/to/data docker compose -f cluster/compose.yaml up -d --scale worker=4
# DATA=/path/to/data docker compose -f cluster/compose.yaml run --rm client shardmr resize raw/ -o small/
x-shardmr: &shardmr
  image: shardmr
  build:
    context: ..
    dockerfile: cluster/Dockerfile
  init: true
  volumes:
    - ${DATA:-.}:/data

services:
  scheduler:
    <<: *shardmr
    command: dask scheduler
    ports:
      - 127.0.0.1:8786:8786
      - 127.0.0.1:8787:8787
  worker:
    <<: *shardmr
    command: dask worker tcp://scheduler:8786 --nthreads 1
    restart: unless-stopped
    depends_on: [scheduler]
  client:
    <<: *shardmr
    profiles: [client]
    environment:
      SHARDMR_CLUSTER: tcp://scheduler:8786
