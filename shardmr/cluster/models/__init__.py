"""Model stages. A shard's task stays on a CPU worker, and sends its batches to a model that a GPU worker keeps loaded.

- `copies` runs in the driver. It starts a long Dask task for each copy of a model, and tells the workers where they are.
- `host` is that task. It holds Dask's GPU resource, and answers requests on its worker's own port.
- `calls` is a shard's side of those requests.
"""
