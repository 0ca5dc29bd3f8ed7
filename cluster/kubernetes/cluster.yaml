# A lasting cluster for the Dask operator. It admits only those who have the key in the secret shardmr-key.
# The operator has no key, so its autoscaler cannot be used: kubectl scale daskworkergroup shardmr-default --replicas 16
# Push the image of cluster/Dockerfile and name it here. The optional secret holds your store's credentials.
apiVersion: kubernetes.dask.org/v1
kind: DaskCluster
metadata:
  name: shardmr
spec:
  worker:
    replicas: 4
    spec:
      containers:
        - name: worker
          image: shardmr
          args: [shardmr, private, --, dask, worker, --name, $(DASK_WORKER_NAME), --nthreads, "2"]
          env:
            - {name: SHARDMR_KEY, value: /keys/key.pem}
            - {name: DASK_SCHEDULER_ADDRESS, value: "tls://shardmr-scheduler:8786"}
          envFrom: &credentials
            - secretRef: {name: shardmr-store, optional: true}
          resources:
            requests: {cpu: "4", memory: 8Gi}
            limits: {cpu: "4", memory: 8Gi}
          volumeMounts: &mounts
            - {name: keys, mountPath: /keys, readOnly: true}
      volumes: &volumes
        - name: keys
          secret: {secretName: shardmr-key, defaultMode: 256} # 0400
  scheduler:
    spec:
      containers:
        - name: scheduler
          image: shardmr
          args: [shardmr, private, --, dask, scheduler]
          env:
            - {name: SHARDMR_KEY, value: /keys/key.pem}
          envFrom: *credentials # submitted scripts run here
          ports:
            - {name: tcp-comm, containerPort: 8786, protocol: TCP}
            - {name: http-dashboard, containerPort: 8787, protocol: TCP}
          readinessProbe:
            tcpSocket: {port: http-dashboard}
          volumeMounts: *mounts
      volumes: *volumes
    service:
      type: ClusterIP
      selector:
        dask.org/cluster-name: shardmr
        dask.org/component: scheduler
      ports:
        - {name: tcp-comm, protocol: TCP, port: 8786, targetPort: tcp-comm}
        - {name: http-dashboard, protocol: TCP, port: 8787, targetPort: http-dashboard}
