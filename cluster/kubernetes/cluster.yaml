# A lasting cluster for the Dask operator, with CPU workers that scale by themselves.
# Push the image of cluster/Dockerfile and name it here. The optional secret holds your store's credentials.
apiVersion: kubernetes.dask.org/v1
kind: DaskCluster
metadata:
  name: shardmr
spec:
  worker:
    replicas: 1
    spec:
      containers:
        - name: worker
          image: shardmr
          args: [dask, worker, --name, $(DASK_WORKER_NAME), --nthreads, "2"]
          envFrom: &credentials
            - secretRef: {name: shardmr-store, optional: true}
          resources:
            requests: {cpu: "4", memory: 8Gi}
            limits: {cpu: "4", memory: 8Gi}
  scheduler:
    spec:
      containers:
        - name: scheduler
          image: shardmr
          args: [dask, scheduler]
          envFrom: *credentials # submitted scripts run here
          ports:
            - {name: tcp-comm, containerPort: 8786, protocol: TCP}
            - {name: http-dashboard, containerPort: 8787, protocol: TCP}
          readinessProbe:
            httpGet: {port: http-dashboard, path: /health}
    service:
      type: ClusterIP
      selector:
        dask.org/cluster-name: shardmr
        dask.org/component: scheduler
      ports:
        - {name: tcp-comm, protocol: TCP, port: 8786, targetPort: tcp-comm}
        - {name: http-dashboard, protocol: TCP, port: 8787, targetPort: http-dashboard}
---
apiVersion: kubernetes.dask.org/v1
kind: DaskAutoscaler
metadata:
  name: shardmr
spec:
  cluster: shardmr
  minimum: 1
  maximum: 64
