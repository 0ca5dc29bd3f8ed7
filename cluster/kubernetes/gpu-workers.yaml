# Workers for train(gpus_per_rank=1) and map_batches(gpus=1).
apiVersion: kubernetes.dask.org/v1
kind: DaskWorkerGroup
metadata:
  name: shardmr-gpu
spec:
  cluster: shardmr
  worker:
    replicas: 2
    spec:
      containers:
        - name: worker
          image: shardmr
          args: [dask, worker, --name, $(DASK_WORKER_NAME), --nthreads, "1", --resources, GPU=1]
          envFrom:
            - secretRef: {name: shardmr-store, optional: true}
          resources:
            limits: {cpu: "12", memory: 48Gi, nvidia.com/gpu: "1"}
          volumeMounts:
            - {name: shared-memory, mountPath: /dev/shm} # NCCL needs more than the default
      volumes:
        - name: shared-memory
          emptyDir: {medium: Memory}
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
