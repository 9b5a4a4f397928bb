# For a Ray cluster whose nodes carry the label sordino/nodes: sordino deploy cluster/cluster.yaml
model: Qwen/Qwen2.5-7B-Instruct
redis: rediss+sentinel://ledger-1,ledger-2,ledger-3/sordino/0?password_env=LEDGER_PASSWORD
secrets_file: /etc/sordino/secrets.json
listen:
  host: 0.0.0.0
  tls: {cert_file: /etc/sordino/tls.crt, key_file: /etc/sordino/tls.key}
  metrics_host: 0.0.0.0
  metrics_port: 9464
  metrics_token_env: METRICS_TOKEN

front_nodes: front
ingress_replicas: 2
meter_replicas: 2

pools:
  shared:
    nodes: paced
    adapt_bits: 2048
    replicas: {min: 2, max: 8}
    engine: {device: cuda}

tenants:
  acme: {key_env: ACME_KEY, sensitive: true, prompt_lanes: 4}
  globex: {key_env: GLOBEX_KEY}
  initech:
    key_env: INITECH_KEY
    pool: dedicated
    dedicated:
      nodes: dedicated
      pace: none
      replicas: {min: 0, max: 2}
      engine: {device: cuda}
