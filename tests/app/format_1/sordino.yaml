format: 1
model: m
secrets_file: secrets.json
pools:
  shared: {pace: {first_ms: 40, prompt_token_ms: 0, token_ms: 10}, max_exposure_bits: 9000}
budget_groups:
  trials: {queries: 50, per: 366d}
templates:
  trial: {budget_group: trials, budget: {per: 366d}}
tenants:
  a: {key_sha256: ca978112ca1bbdcafac231b39a23dc4da786eff8147c4e72b9807785afee48bb}
