# From the repository's root:  docker build -f cluster/Dockerfile -t shardmr .
FROM python:3.12-slim
ARG EXTRAS=s3,gcs,http,parquet
COPY pyproject.toml setup.py README.md LICENSE /src/
COPY shardmr /src/shardmr
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev libjpeg-dev libjpeg62-turbo \
    && pip install --no-cache-dir "/src[$EXTRAS]" \
    && apt-get purge -y --auto-remove gcc libc6-dev libjpeg-dev && rm -rf /var/lib/apt/lists/*
COPY jobs /jobs
WORKDIR /data
CMD ["shardmr", "--help"]
