# Two tenants on one machine. Set ACME_KEY and GLOBEX_KEY, then: sordino serve cluster/sordino.yaml
model: HuggingFaceTB/SmolLM2-135M-Instruct
listen: {host: 127.0.0.1, grpc_port: 9000, http_port: 8000}

pools:
  shared:
    pace: auto
    adapt_bits: 2048

budget_groups:
  trials: {queries: 5000, bits: 2048, per: 1h}

tenants:
  acme:
    key_env: ACME_KEY
    prompt_lanes: 2
    budget: {queries: 10000, tokens: 5000000, bits: 1024, per: 1h, concurrent: 16}
  globex:
    key_env: GLOBEX_KEY
    budget_group: trials
    budget: {queries: 100, bits: 256, per: 1h, concurrent: 4}
