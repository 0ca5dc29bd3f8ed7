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
          args: [shardmr, private, --, dask, worker, --name, $(DASK_WORKER_NAME), --nthreads, "1", --resources, GPU=1]
          env:
            - {name: SHARDMR_KEY, value: /keys/key.pem}
            - {name: DASK_SCHEDULER_ADDRESS, value: "tls://shardmr-scheduler:8786"}
          envFrom:
            - secretRef: {name: shardmr-store, optional: true}
          resources:
            limits: {cpu: "12", memory: 48Gi, nvidia.com/gpu: "1"}
          volumeMounts:
            - {name: shared-memory, mountPath: /dev/shm} # NCCL needs more than the default
            - {name: keys, mountPath: /keys, readOnly: true}
      volumes:
        - name: keys
          secret: {secretName: shardmr-key, defaultMode: 256} # 0400
        - name: shared-memory
          emptyDir: {medium: Memory}
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
