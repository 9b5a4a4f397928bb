-- An operator's change to the directory, with its effects on the ledger and its record.
-- Returns 0, and changes nothing, if it was worked out from entries that have changed since.

local ENTRIES, REVISIONS = PREFIX .. 'directory', PREFIX .. 'directory:revisions'
local ADAPTERS = PREFIX .. 'directory:adapters'
if redis.call('EXISTS', PREFIX .. 'done:' .. args.id) == 1 then return 1 end

local revision = tonumber(redis.call('ZRANGE', REVISIONS, -1, -1, 'WITHSCORES')[2] or 0)
if args.revision and revision > args.revision then return 0 end
for name in pairs(args.entries) do
  if tonumber(redis.call('ZSCORE', REVISIONS, name) or 0) > args.read_revision then return 0 end
end
is_first_run(args.id)

for name, value in pairs(args.entries) do
  -- From the clock, so that readers miss nothing after a failover that lost the latest changes.
  revision = math.max(revision + 1, now)
  redis.call('HSET', ENTRIES, name, value)
  redis.call('ZADD', REVISIONS, revision, name)
end
for name, adapters in pairs(args.adapters) do
  if adapters == '' then redis.call('HDEL', ADAPTERS, name) else redis.call('HSET', ADAPTERS, name, adapters) end
end

for _, policy in ipairs(args.granted_to) do
  local account = load_account(policy.key)
  adopt_limits(account, policy)
  account['microbits:spent'] = account['microbits:spent'] - args.granted_microbits
  write_hash(policy.key, account)
end
for _, pool in ipairs(args.forget_history or {}) do redis.call('DEL', history_key(args.tenant, pool)) end
record(args.tenant, args.record)
return 1
