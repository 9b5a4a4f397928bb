-- An operator's change to the directory, with its effects on the ledger and its record.
-- Returns 0, and changes nothing, if it was worked out from entries that have changed since, or if
-- others may have used up the room that it found under a ceiling.
--include indexing

local MOST_EXACT = 2 ^ 52

local function still_fits(room)
  local since = -room.added_bits
  for _, pool in ipairs(room.pools) do since = since + tonumber(redis.call('HGET', ADDED, pool) or 0) end
  -- Less than nothing: a failover has lost changes.
  return indexed('unpriced') <= room.revision and 0 <= since and since <= room.spare_bits
end

if redis.call('EXISTS', PREFIX .. 'done:' .. args.id) == 1 then return 1 end
if not fold() then return 0 end
for _, room in ipairs(args.rooms) do
  if not still_fits(room) then return 0 end
end
for name in pairs(args.entries) do
  if tonumber(redis.call('ZSCORE', REVISIONS, name) or 0) > args.read_revision then return 0 end
end
is_first_run(args.id)

local revision = indexed('revision')
for name, value in pairs(args.entries) do
  -- From the clock, so that readers miss nothing after a failover that lost the latest changes.
  revision = math.max(revision + 1, now)
  redis.call('HSET', ENTRIES, name, value)
  redis.call('ZADD', REVISIONS, revision, name)
end
for name, adapters in pairs(args.adapters) do
  if adapters == '' then redis.call('HDEL', ADAPTERS, name) else redis.call('HSET', ADAPTERS, name, adapters) end
end
local is_priced = true
for pool, bits in pairs(args.added_bits) do
  if redis.call('HINCRBY', ADDED, pool, integer(bits)) > MOST_EXACT then is_priced = false end
end
if not is_priced then redis.call('DEL', ADDED) end
fold(is_priced)

for _, policy in ipairs(args.granted_to) do
  local account = load_account(policy.key)
  adopt_limits(account, policy)
  account['microbits:spent'] = account['microbits:spent'] - args.granted_microbits
  write_hash(policy.key, account)
end
for _, pool in ipairs(args.forget_history or {}) do redis.call('DEL', history_key(args.tenant, pool)) end
record(args.tenant, args.record)
return 1
