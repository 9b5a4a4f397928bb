-- Precedes every script. `now` (microseconds), `FORMAT`, `PREFIX` and `args` are already defined.
--
-- A bucket stores what was spent and has not yet drained away, never a balance. So no restart
-- or change of limits can refill it, and only a grant, which is negative spending, can lift its
-- balance plus holds above its size.

local stored_format = redis.call('GET', 'sordino:format')
if stored_format and stored_format ~= FORMAT then
  return redis.error_reply('The ledger is in format ' .. stored_format .. ', not ' .. FORMAT)
end

local RESOURCES = {'queries', 'tokens', 'microbits'}
local LEASES, ROSTER = PREFIX .. 'leases', PREFIX .. 'directory:roster'
local WAITING, COUNTS, ROOM = PREFIX .. 'log:waiting', PREFIX .. 'log:counts', PREFIX .. 'log:room'
-- How many chains each party of the log has had, and which parties the config has.
local PARTIES, CONFIGURED_PARTIES = PREFIX .. 'log:parties', PREFIX .. 'log:configured'
local ORDER_US = 3000000  -- log.py has it too
-- Longer than any call can stay in flight, so a late repeat finds its hold closed.
local TOMBSTONE_S = 600
local HOUR_US, CAUSE_HOURS = 3600000000, 24
local LOAD_WINDOW_US = 60000000
-- A tenant's record of early looks: the chance of a miss before any, and how many it averages over.
local FIRST_MISS_PPM, EARLY_LOOKS = 250000, 64

-- All that a tenant can read follows this time, which its ingress gives: a refilling bucket is a
-- microsecond clock, and would show how long the call took. Leases follow `now`.
local MOST_LAG_US = 10000000
local as_of = math.max(now - MOST_LAG_US, math.min(args.as_of_us or now, now))

-- For arguments that must be integers: Redis 7.2.0 to 7.2.4 would pass 100000000 as 1e+8.
local function integer(number) return string.format('%.0f', number) end

local function read_hash(key)
  local flat, hash = redis.call('HGETALL', key), {}
  for i = 1, #flat, 2 do hash[flat[i]] = tonumber(flat[i + 1]) or flat[i + 1] end
  return hash
end

local function write_hash(key, hash)
  local flat = {}
  for field, value in pairs(hash) do
    flat[#flat + 1] = field
    flat[#flat + 1] = value
  end
  redis.call('HSET', key, unpack(flat))
end

-- Whole units only, rounded against the spender; `since` keeps the fraction for next time.
local function drain(account, r)
  local limit, elapsed = account[r .. ':limit'], math.max(0, as_of - account[r .. ':since'])
  local drained = math.floor(elapsed * limit / account.per_us)
  if drained >= account[r .. ':spent'] then
    account[r .. ':spent'] = math.min(0, account[r .. ':spent'])
    account[r .. ':since'] = math.max(as_of, account[r .. ':since'])
  elseif drained > 0 then
    account[r .. ':spent'] = account[r .. ':spent'] - drained
    account[r .. ':since'] = account[r .. ':since'] + math.ceil(drained * account.per_us / limit)
  end
end

-- The default tier is nil here, and its fields have the plain names.
local function of_tier(field, tier) return tier and field .. ':' .. tier or field end

-- So is a tenant's only pool.
local function of_pool(field, pool) return field .. (pool or '') end

-- The field `slots_used` counts every tier's.
local function slots_used(account, tier)
  if tier then return account[of_tier('slots_used', tier)] or 0 end
  return account.slots_used - slots_used(account, 'priority') - slots_used(account, 'flex')
end

local function count_slot(account, tier, more)
  account.slots_used = math.max(0, account.slots_used + more)
  if tier then account[of_tier('slots_used', tier)] = math.max(0, slots_used(account, tier) + more) end
end

local function load_account(key)
  local account = read_hash(key)
  if not account.per_us then
    account = {per_us = 1, slots_used = 0, prompt_clock = 0}
    for _, r in ipairs(RESOURCES) do
      for _, part in ipairs({':limit', ':spent', ':held', ':since'}) do account[r .. part] = 0 end
    end
  end
  for _, r in ipairs(RESOURCES) do drain(account, r) end
  -- In an upgrade, a Meter that knows no tiers may have closed their holds.
  for _, field in ipairs({'slots_used:priority', 'slots_used:flex'}) do
    account[field] = account[field] and math.min(account[field], account.slots_used)
  end
  return account
end

-- Time that has passed drains at the old rate; new limits apply from now. True if any changed.
local function adopt_limits(account, policy)
  local changed = false
  for _, r in ipairs(RESOURCES) do
    if account[r .. ':limit'] ~= policy.limits[r] or account.per_us ~= policy.per_us then
      account[r .. ':limit'] = policy.limits[r]
      account[r .. ':since'] = math.max(as_of, account[r .. ':since'])
      changed = true
    end
  end
  account.per_us = policy.per_us
  return changed
end

local function balance(account, r)
  return account[r .. ':limit'] - account[r .. ':spent'] - account[r .. ':held']
end

-- Nil if the amount fits now, -1 if it never will, else the microseconds until it should.
local function wait_for(account, r, amount)
  local limit, missing = account[r .. ':limit'], amount - balance(account, r)
  if amount == 0 or missing <= 0 then return nil end
  if amount > limit then return -1 end
  local refill_us = math.ceil(missing * account.per_us / limit)
  return math.max(1, account[r .. ':since'] + refill_us - as_of)
end

-- The peak of this window and the last, so that a tenant's replicas do not change with each request.
local function recent_load(account, load)
  local age_us = as_of - (account.load_since or 0)
  if age_us >= LOAD_WINDOW_US then
    account.load_before = age_us < 2 * LOAD_WINDOW_US and account.load or 0
    account.load, account.load_since = 0, as_of
  end
  account.load = math.max(account.load, load)
  return math.max(account.load, account.load_before)
end

local function causes_key(tenant_key, hours_ago)
  return tenant_key .. ':causes:' .. (math.floor(as_of / HOUR_US) - hours_ago)
end

local function directory_entry(name)
  local stored = redis.call('HGET', PREFIX .. 'directory', 'tenant:' .. name)
  return stored and cjson.decode(stored)
end

-- As in names.py.
local function holder_of(generation) return tonumber((generation or ''):match('^(%d+)%.') or 0) end

-- Each holder of a name has a chain of records.
local function chain_key(tenant_key, generation)
  local holder = holder_of(generation)
  return holder > 0 and tenant_key .. ':' .. holder or tenant_key
end

-- Queues a record for the signed log. `parts` is JSON objects, with commas between them.
--
-- Records wait for ORDER_US, and are then signed in the order of their public times. So a chain does
-- not show how long a record took to get here, unless it took longer than that. At one time, those
-- of requests follow their random ids.
local function record(tenant_key, generation, parts, at_us, request_id)
  local chain = tenant_key and chain_key(tenant_key, generation) or ''
  if tenant_key then
    redis.call('HINCRBY', COUNTS, chain, 0)
    parts = parts .. ',' .. cjson.encode({generation = generation or ''})
  end
  local place = redis.sha1hex(request_id or '') .. string.format('%016.0f', redis.call('HINCRBY', ROOM, 'queued', 1))
  at_us = math.max(now - ORDER_US, math.min(at_us, now))
  redis.call('ZADD', WAITING, integer(at_us), table.concat({place, chain, parts}, ' '))
end

local function generation_in(usage_key) return usage_key and cjson.decode(usage_key)[2] end

local function past_levels_key(member) return PREFIX .. 'past-levels:' .. member end

-- Notes that `member` could see, until now, the pace levels that the roster gives for `source`.
local function keep_levels(member, source)
  for _, terms in ipairs(cjson.decode(redis.call('HGET', ROSTER, source) or '[]')) do
    redis.call('ZADD', past_levels_key(member), integer(now), terms)
  end
end

-- False if a call with this id has run already.
local function is_first_run(id)
  return redis.call('SET', PREFIX .. 'done:' .. id, 1, 'NX', 'EX', TOMBSTONE_S)
end

local function hold_key(id) return PREFIX .. 'hold:' .. id end

local function account_keys(hold) return {hold.tenant, hold.group} end

local function bury(id)
  redis.call('DEL', hold_key(id))
  redis.call('HSET', hold_key(id), 'closed', 1)
  redis.call('EXPIRE', hold_key(id), TOMBSTONE_S)
  redis.call('ZREM', LEASES, id)
end

local function note_cause(tenant_key, cause, microbits)
  redis.call('HINCRBY', causes_key(tenant_key, 0), cause, integer(microbits))
  redis.call('EXPIRE', causes_key(tenant_key, 0), CAUSE_HOURS * 3600)
end

-- A group's answer tells of its other members, so the member who hears it pays. The group does
-- not: it may have nothing left. The caller writes the account, and sees to the record.
local function charge_group_look(tenant_key, tenant, microbits)
  tenant['microbits:spent'] = tenant['microbits:spent'] + microbits
  note_cause(tenant_key, 'group', microbits)
end

-- In bits, since version 0.1 may be the one to sign it, and would not convert.
local function group_charge(microbits) return string.format('{"group_bits":%.6f}', microbits / 1e6) end

-- Usage for billing. A tenant has a hash for each day, with a field for each hour and
-- `UsageKey`, whose value is the `Counts` of usage.py.
local BLOCK_HOURS, USAGE_KEPT_S = 768, (400 + 32) * 86400
local REFUSAL_SLOT_US, REFUSALS = 5000000, 6

local function usage_key(tenant_key, day) return tenant_key .. ':usage:' .. integer(day) end

local function recent_refusals_key(tenant_key, slot) return tenant_key .. ':refusals:' .. integer(slot) end

local function sum_counts(stored, more)
  local sums = {}
  for count in string.gmatch(stored or '0 0 0 0 0 0 0', '%S+') do
    sums[#sums + 1] = integer(count + (more[#sums + 1] or 0))
  end
  return table.concat(sums, ' ')
end

-- Returns the field.
local function add_usage(tenant_key, whose, hour, counts)
  local tenant, generation, model, tier = unpack(whose)
  local block, field = math.floor(hour / BLOCK_HOURS), table.concat({integer(hour), generation, tier, model}, ' ')
  local key, index = usage_key(tenant_key, math.floor(hour / 24)), PREFIX .. 'usage:' .. integer(block)
  local stored = redis.call('HGET', key, field)
  redis.call('HSET', key, field, sum_counts(stored, counts))
  if not stored then
    redis.call('ZADD', index, 0, tenant)
    for _, each in ipairs({key, index}) do redis.call('EXPIRE', each, USAGE_KEPT_S) end
  end
  return field
end

-- The only other place that charges, so no charge lacks its record.
local function close(id, hold, used, outcome, causes, billed, at_us)
  if billed and hold.usage_key then add_usage(hold.tenant, cjson.decode(hold.usage_key), hold.hour, billed) end
  local charge = '{"charged":{"queries":%.0f,"tokens":%.0f,"microbits":%.0f}}'
  charge = string.format(charge, used.queries, used.tokens, used.microbits)
  if hold.group_microbits then charge = charge .. ',' .. group_charge(hold.group_microbits) end
  record(hold.tenant, generation_in(hold.usage_key), table.concat({hold.facts or '{}', outcome, charge}, ','), at_us, id)
  for cause, microbits in pairs(causes) do note_cause(hold.tenant, cause, microbits) end
  for _, key in ipairs(account_keys(hold)) do
    local account = load_account(key)
    for _, r in ipairs(RESOURCES) do
      account[r .. ':held'] = math.max(0, account[r .. ':held'] - hold[r])
      account[r .. ':spent'] = account[r .. ':spent'] + used[r]
    end
    count_slot(account, hold.tier, -1)
    write_hash(key, account)
  end
  bury(id)
end

-- The hold, if it is still open. One past its lease is charged in full first, since a crashed
-- ingress may have released everything. Nothing is billed, since it may have released nothing.
local function open_hold(id)
  local hold = read_hash(hold_key(id))
  if not hold.tenant then return nil end
  if hold.lease_ends > now then return hold end
  local ended_us = hold.lease_ends_as_of or hold.lease_ends
  close(id, hold, hold, '{"event":"expired"}', {expired = hold.microbits}, {0, 0, 0, 0, 0, 0, 1}, ended_us)
  return nil
end

local function renew(id, hold)
  hold.lease_ends = math.max(hold.lease_ends or 0, now + hold.lease_us)
  hold.lease_ends_as_of = math.max(hold.lease_ends_as_of or 0, as_of + hold.lease_us)
  write_hash(hold_key(id), hold)
  redis.call('ZADD', LEASES, hold.lease_ends, id)
end

local function history_key(tenant_key, pool) return of_pool(tenant_key .. ':history', pool) end
