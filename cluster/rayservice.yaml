# Sordino on Kubernetes, with KubeRay 1.7. docs/deployment.md says what to create first.
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: sordino
spec:
  # KubeRay would send traffic to Serve's proxy on the head, and Sordino runs none.
  excludeHeadPodFromServeSvc: true
  # KubeRay points this at one cluster, and moves it when an upgrade's cluster is ready.
  # It selects every worker, so the ports go by names that only the front's pods have.
  serveService:
    metadata: {name: sordino-api}
    spec:
      ports:
        - {name: serve, port: 8000, targetPort: serve}
        - {name: serve-grpc, port: 9000, targetPort: serve-grpc}
  serveConfigV2: |
    proxy_location: Disabled
    applications:
      - name: sordino
        import_path: sordino.app.cluster:build
        # Serve runs the builder where this selector says, which must be the config's front_nodes.
        # These options replace all of the Meter's own, so they repeat them.
        deployments:
          - name: meter
            ray_actor_options:
              label_selector: {sordino/nodes: front}
              num_cpus: 0
              num_gpus: 0
              runtime_env:
                env_vars:
                  RAY_SERVE_THROUGHPUT_OPTIMIZED: "1"
                  RAY_SERVE_ENABLE_DIRECT_INGRESS: "0"
                  RAY_SERVE_REQUEST_PATH_LOG_BUFFER_SIZE: "1"
                  RAY_SERVE_METRICS_EXPORT_INTERVAL_MS: "5000"
                  TOKENIZERS_PARALLELISM: "false"
        args:
          config:
            model: Qwen/Qwen2.5-7B-Instruct
            redis: redis://sordino-ledger:6379/0?password_env=LEDGER_PASSWORD
            secrets_file: /etc/sordino/secrets/secrets.json
            listen:
              host: 0.0.0.0
              metrics_host: 0.0.0.0
              metrics_port: 9464
              metrics_token_env: METRICS_TOKEN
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
          # Leave app.kubernetes.io/name to KubeRay: the head's Service selects by it.
          labels: {app.kubernetes.io/part-of: sordino, app.kubernetes.io/component: head}
        spec:
          containers:
            - name: ray
              image: &image sordino:0.2.0
              env:
                - &ledger_password
                  name: LEDGER_PASSWORD
                  valueFrom:
                    secretKeyRef: {name: sordino-redis, key: LEDGER_PASSWORD}
              ports:
                - {name: gcs-server, containerPort: 6379}
                - {name: dashboard, containerPort: 8265}
                # Unused here, but KubeRay drops any port of serveService that the head does not name.
                - {name: serve, containerPort: 8000}
                - {name: serve-grpc, containerPort: 9000}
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
    workerGroupSpecs:
      - groupName: front
        replicas: 2
        minReplicas: 2
        maxReplicas: 2
        labels: {sordino/nodes: front}
        template:
          metadata:
            labels: {app.kubernetes.io/part-of: sordino, app.kubernetes.io/component: front}
          spec:
            # A pod is a Ray node, so only this keeps the front off the engines' machines.
            affinity:
              podAntiAffinity:
                requiredDuringSchedulingIgnoredDuringExecution:
                  - topologyKey: kubernetes.io/hostname
                    labelSelector:
                      matchLabels: {app.kubernetes.io/part-of: sordino, app.kubernetes.io/component: paced}
            terminationGracePeriodSeconds: 60
            containers:
              - name: ray
                image: *image
                # For the builder, which passes on only the keys' hashes.
                envFrom:
                  - secretRef: {name: sordino-keys}
                  - secretRef: {name: sordino-metrics}
                env: [*ledger_password]
                ports:
                  - {name: serve, containerPort: 8000}
                  - {name: serve-grpc, containerPort: 9000}
                  - {name: operator, containerPort: 9464}
                volumeMounts:
                  - {name: secrets, mountPath: /etc/sordino/secrets, readOnly: true}
                  - {name: tls, mountPath: /etc/sordino/tls, readOnly: true}
                resources:
                  requests: {cpu: "4", memory: 8Gi}
                  limits: {cpu: "4", memory: 8Gi}
                livenessProbe: *node_is_up
                readinessProbe:
                  httpGet: {path: /health, port: 9464, scheme: HTTPS}
                  periodSeconds: 2
                  failureThreshold: 2
                # The pod leaves the Service at once, and its streams get this long to end.
                lifecycle:
                  preStop:
                    exec: {command: [sleep, "40"]}
            volumes:
              - name: secrets
                secret: {secretName: sordino-secrets}
              - name: tls
                secret: {secretName: sordino-tls}
      - groupName: paced
        replicas: 2
        minReplicas: 2
        maxReplicas: 9
        labels: {sordino/nodes: paced}
        template:
          metadata:
            labels: {app.kubernetes.io/part-of: sordino, app.kubernetes.io/component: paced}
          spec:
            containers:
              - name: ray
                image: *image
                env: [*ledger_password]
                # A replica's GPUs must all be in one pod. KubeRay mounts a /dev/shm as large as
                # the memory limit, which is what vLLM's tensor-parallel workers talk through.
                resources:
                  requests: {cpu: "8", memory: 48Gi, nvidia.com/gpu: 1}
                  limits: {cpu: "8", memory: 48Gi, nvidia.com/gpu: 1}
                livenessProbe: *node_is_up
                # KubeRay's default asks Serve's proxy, and would never pass.
                readinessProbe:
                  httpGet: {path: /api/local_raylet_healthz, port: 52365}
                  periodSeconds: 5
---
# Ray's ports run any code that they are sent, so only Sordino's own pods and KubeRay reach them.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: sordino-within
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/part-of: sordino}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/part-of: sordino}
    - from:
        - namespaceSelector:
            matchLabels: {sordino/kuberay: "true"}
          podSelector:
            matchLabels: {app.kubernetes.io/component: kuberay-operator}
      ports:
        - {port: 8265}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: sordino-front
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/part-of: sordino, app.kubernetes.io/component: front}
  policyTypes: [Ingress]
  ingress:
    - from:
        - namespaceSelector:
            matchLabels: {sordino/caller: "true"}
      ports:
        - {port: 8000}
        - {port: 9000}
    # The metrics tell of every tenant's load.
    - from:
        - namespaceSelector:
            matchLabels: {sordino/scraper: "true"}
      ports:
        - {port: 9464}
