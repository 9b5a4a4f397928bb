# The ledger. Whatever it forgets is refilled, so every write is synced.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: sordino-ledger
spec:
  serviceName: sordino-ledger
  replicas: 1
  selector:
    matchLabels: {app.kubernetes.io/part-of: sordino, app.kubernetes.io/component: ledger}
  template:
    metadata:
      labels: {app.kubernetes.io/part-of: sordino, app.kubernetes.io/component: ledger}
    spec:
      containers:
        - name: valkey
          image: valkey/valkey:9.1
          args: [--requirepass, $(PASSWORD), --appendonly, "yes", --appendfsync, always, --maxmemory-policy, noeviction]
          env:
            - name: PASSWORD
              valueFrom:
                secretKeyRef: {name: sordino-redis, key: LEDGER_PASSWORD}
          readinessProbe:
            tcpSocket: {port: 6379}
          volumeMounts:
            - {name: data, mountPath: /data}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 10Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: sordino-ledger
spec:
  selector: {app.kubernetes.io/part-of: sordino, app.kubernetes.io/component: ledger}
  ports:
    - {name: redis, port: 6379}
---
# Ray's own state, so that the head can restart. It must not share the ledger's server.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: sordino-gcs
spec:
  serviceName: sordino-gcs
  replicas: 1
  selector:
    matchLabels: {app.kubernetes.io/part-of: sordino, app.kubernetes.io/component: gcs}
  template:
    metadata:
      labels: {app.kubernetes.io/part-of: sordino, app.kubernetes.io/component: gcs}
    spec:
      containers:
        - name: valkey
          image: valkey/valkey:9.1
          args: [--requirepass, $(PASSWORD), --appendonly, "yes", --appendfsync, everysec, --maxmemory-policy, noeviction]
          env:
            - name: PASSWORD
              valueFrom:
                secretKeyRef: {name: sordino-redis, key: GCS_PASSWORD}
          readinessProbe:
            tcpSocket: {port: 6379}
          volumeMounts:
            - {name: data, mountPath: /data}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 2Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: sordino-gcs
spec:
  selector: {app.kubernetes.io/part-of: sordino, app.kubernetes.io/component: gcs}
  ports:
    - {name: redis, port: 6379}
