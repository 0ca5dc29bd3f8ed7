# DATA=/path/to/data docker compose -f cluster/compose.yaml up -d --scale worker=4
# DATA=/path/to/data docker compose -f cluster/compose.yaml run --rm client shardmr resize raw/ -o small/
# The cluster admits only those who have the key in the volume `keys`. A job prints the dashboard's address with its
# token: open that with 127.0.0.1 as the host.
x-shardmr: &shardmr
  image: shardmr
  build:
    context: ..
    dockerfile: cluster/Dockerfile
  init: true
  entrypoint: [shardmr, private, --]
  environment: &environment
    SHARDMR_KEY: /keys/key.pem
  volumes:
    - ${DATA:-.}:/data
    - keys:/keys

services:
  scheduler:
    <<: *shardmr
    command: dask scheduler
    ports:
      - 127.0.0.1:8787:8787
  worker:
    <<: *shardmr
    command: dask worker tls://scheduler:8786 --nthreads 1
    restart: unless-stopped
    depends_on: [scheduler]
  client:
    <<: *shardmr
    profiles: [client]
    environment:
      <<: *environment
      SHARDMR_CLUSTER: tls://scheduler:8786

volumes:
  keys:
