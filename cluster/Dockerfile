# From the repository's root:  docker build -f cluster/Dockerfile -t shardmr .
FROM python:3.12-slim
ARG EXTRAS=s3,gcs,http,parquet
COPY pyproject.toml README.md LICENSE /src/
COPY shardmr /src/shardmr
RUN pip install --no-cache-dir "/src[$EXTRAS]"
COPY jobs /jobs
WORKDIR /data
CMD ["shardmr", "--help"]
