-- An operator's change to the directory, with its effects on the ledger and its record.
-- Returns 0, and changes nothing, if it was worked out from entries that have changed since, or if
-- others may have used up the room that it found under a ceiling.
--include indexing
--include folding

local MOST_EXACT = 2 ^ 52

local function still_fits(room)
  local since = -room.added_bits
  for _, pool in ipairs(room.pools) do since = since + tonumber(redis.call('HGET', ADDED, pool) or 0) end
  -- Less than nothing: a failover has lost changes.
  return indexed('unpriced') <= room.revision and 0 <= since and since <= room.spare_bits
end

-- The next holder gets what was spent, or removing and adding would refill it, and nothing else.
local function clear_for_a_new_holder()
  if tonumber(redis.call('HGET', args.tenant, 'microbits:spent') or 0) < 0 then
    redis.call('HSET', args.tenant, 'microbits:spent', 0)
  end
  for _, field in ipairs(redis.call('HKEYS', args.tenant)) do
    for _, start in ipairs({'^miss_ppm', '^early_looks', '^load'}) do
      if field:match(start) then redis.call('HDEL', args.tenant, field) end
    end
  end
  for hours_ago = 0, CAUSE_HOURS - 1 do redis.call('DEL', causes_key(args.tenant, hours_ago)) end
  local levels = past_levels_key('tenant:' .. args.name)
  if redis.call('EXISTS', levels) == 1 then redis.call('RENAME', levels, past_levels_key('tenant:' .. args.former_name)) end
end

-- A tenant that moves has seen the levels of the template that it leaves.
local function take_levels_along(member, template)
  local own = past_levels_key(member)
  redis.call('ZUNIONSTORE', own, 2, own, past_levels_key(template), 'AGGREGATE', 'MAX')
  keep_levels(member, template)
end

if redis.call('EXISTS', PREFIX .. 'done:' .. args.id) == 1 then return 1 end
if not is_indexed() then return 0 end
for _, room in ipairs(args.rooms) do
  if not still_fits(room) then return 0 end
end
for name in pairs(args.entries) do
  if tonumber(redis.call('ZSCORE', REVISIONS, name) or 0) > args.read_revision then return 0 end
end
is_first_run(args.id)
if args.former_name then clear_for_a_new_holder() end
if args.left_template then take_levels_along('tenant:' .. args.name, 'template:' .. args.left_template) end
if args.is_on_roster then
  redis.call('HSETNX', ROSTER, 'tenant:' .. args.name, '[]')
elseif args.is_on_roster == false then
  redis.call('HDEL', ROSTER, 'tenant:' .. args.name)
end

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
if fold() and not is_priced then void_earlier_checks() end

for _, policy in ipairs(args.granted_to) do
  local account = load_account(policy.key)
  adopt_limits(account, policy)
  account['microbits:spent'] = account['microbits:spent'] - args.granted_microbits
  write_hash(policy.key, account)
end
for _, pool in ipairs(args.forget_history or {}) do redis.call('DEL', history_key(args.tenant, pool)) end
local entry = args.name and directory_entry(args.name)
record(args.tenant, args.generation or entry and entry.generation or '', args.record, now)
return 1
