# Sordino on Kubernetes, with KubeRay 1.7. docs/deployment.md says what to create first.
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: sordino
spec:
  # KubeRay would send traffic to Serve's proxy on the head, and Sordino runs none.
  excludeHeadPodFromServeSvc: true
  serveConfigV2: |
    proxy_location: Disabled
    applications:
      - name: sordino
        import_path: sordino.app.cluster:build
        args:
          config:
            model: Qwen/Qwen2.5-7B-Instruct
            redis: redis://sordino-ledger:6379/0?password_env=LEDGER_PASSWORD
            secrets_file: /etc/sordino/secrets/secrets.json
            listen:
              host: 0.0.0.0
              metrics_host: 0.0.0.0
              metrics_port: 9464
              tls: {cert_file: /etc/sordino/tls/tls.crt, key_file: /etc/sordino/tls/tls.key}
            front_nodes: front
            ingress_replicas: 2
            meter_replicas: 2
            admin: {key_env: ADMIN_KEY}
            pools:
              shared:
                nodes: paced
                adapt_bits: 2048
                replicas: {min: 2, max: 8}
                engine: {device: cuda, gpus: 1}
                max_exposure_bits: 50000
            budget_groups:
              trials: {queries: 50000, bits: 8192, member_share: 0.05, prompt_lanes: 4}
            templates:
              trial: {budget_group: trials, budget: {queries: 100, bits: 256, concurrent: 2}}
              customer: {prompt_lanes: 2}
            service_keys:
              backend: {key_env: BACKEND_KEY, templates: [trial, customer]}
  rayClusterConfig:
    rayVersion: 2.61.0
    enableInTreeAutoscaling: true
    authOptions: {mode: token}
    gcsFaultToleranceOptions:
      redisAddress: sordino-gcs:6379
      redisPassword:
        valueFrom:
          secretKeyRef: {name: sordino-redis, key: GCS_PASSWORD}
    headGroupSpec:
      rayStartParams: {num-cpus: "0", disable-usage-stats: "true"}
      template:
        metadata:
          labels: {app.kubernetes.io/name: sordino, app.kubernetes.io/component: head}
        spec:
          containers:
            - name: ray
              image: &image sordino:0.2.0
              # The builder runs here, and passes on only the keys' hashes.
              envFrom:
                - secretRef: {name: sordino-keys}
              env:
                - &ledger_password
                  name: LEDGER_PASSWORD
                  valueFrom:
                    secretKeyRef: {name: sordino-redis, key: LEDGER_PASSWORD}
              volumeMounts:
                - &secrets_mount {name: secrets, mountPath: /etc/sordino/secrets, readOnly: true}
              resources:
                requests: {cpu: "2", memory: 8Gi}
                limits: {memory: 8Gi}
              livenessProbe: &node_is_up
                httpGet: {path: /api/local_raylet_healthz, port: 52365}
                initialDelaySeconds: 30
                periodSeconds: 5
                timeoutSeconds: 5
                failureThreshold: 24
              readinessProbe:
                httpGet: {path: /api/gcs_healthz, port: 8265}
                periodSeconds: 5
                timeoutSeconds: 5
          volumes:
            - &secrets_volume
              name: secrets
              secret: {secretName: sordino-secrets}
    workerGroupSpecs:
      - groupName: front
        replicas: 2
        minReplicas: 2
        maxReplicas: 2
        labels: {sordino/nodes: front}
        template:
          metadata:
            labels: {app.kubernetes.io/name: sordino, app.kubernetes.io/component: front}
          spec:
            # A pod is a Ray node, so only this keeps the front off the engines' machines.
            affinity:
              podAntiAffinity:
                requiredDuringSchedulingIgnoredDuringExecution:
                  - topologyKey: kubernetes.io/hostname
                    labelSelector:
                      matchLabels: {app.kubernetes.io/name: sordino, app.kubernetes.io/component: paced}
            terminationGracePeriodSeconds: 60
            containers:
              - name: ray
                image: *image
                env: [*ledger_password]
                ports:
                  - {name: serve, containerPort: 8000}
                  - {name: grpc, containerPort: 9000}
                  - {name: operator, containerPort: 9464}
                volumeMounts:
                  - *secrets_mount
                  - {name: tls, mountPath: /etc/sordino/tls, readOnly: true}
                resources:
                  requests: {cpu: "4", memory: 8Gi}
                  limits: {cpu: "4", memory: 8Gi}
                livenessProbe: *node_is_up
                readinessProbe:
                  httpGet: {path: /health, port: 9464}
                  periodSeconds: 2
                  failureThreshold: 2
                # The pod leaves the Service at once, and its streams get this long to end.
                lifecycle:
                  preStop:
                    exec: {command: [sleep, "40"]}
            volumes:
              - *secrets_volume
              - name: tls
                secret: {secretName: sordino-tls}
      - groupName: paced
        replicas: 2
        minReplicas: 2
        maxReplicas: 9
        labels: {sordino/nodes: paced}
        template:
          metadata:
            labels: {app.kubernetes.io/name: sordino, app.kubernetes.io/component: paced}
          spec:
            containers:
              - name: ray
                image: *image
                env: [*ledger_password]
                resources:
                  requests: {cpu: "8", memory: 48Gi, nvidia.com/gpu: 1}
                  limits: {cpu: "8", memory: 48Gi, nvidia.com/gpu: 1}
                livenessProbe: *node_is_up
                # KubeRay's default asks Serve's proxy, and would never pass.
                readinessProbe:
                  httpGet: {path: /api/local_raylet_healthz, port: 52365}
                  periodSeconds: 5
---
# Call this one. The Service that KubeRay makes also selects the engines' pods.
apiVersion: v1
kind: Service
metadata:
  name: sordino-api
spec:
  selector: {app.kubernetes.io/name: sordino, app.kubernetes.io/component: front}
  ports:
    - {name: grpc, port: 9000, targetPort: grpc}
    - {name: https, port: 8000, targetPort: serve}
---
# Ray's ports run any code that they are sent, so only Sordino's own pods and KubeRay reach them.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: sordino-within
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: sordino}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: sordino}
    - from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: kuberay-system}
      ports:
        - {port: 8265}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: sordino-front
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: sordino, app.kubernetes.io/component: front}
  policyTypes: [Ingress]
  ingress:
    - from:
        - namespaceSelector:
            matchLabels: {sordino/caller: "true"}
      ports:
        - {port: 8000}
        - {port: 9000}
    - from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: monitoring}
      ports:
        - {port: 9464}
