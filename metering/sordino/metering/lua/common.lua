-- What the log, the usage and the directory share. In every script it follows bound/lua/buckets.lua.

local ROSTER, CAUSE_HOURS = PREFIX .. 'directory:roster', 24
local WAITING, COUNTS, ROOM = PREFIX .. 'log:waiting', PREFIX .. 'log:counts', PREFIX .. 'log:room'
-- How many chains each party of the log has had, and which parties the config has.
local PARTIES, CONFIGURED_PARTIES = PREFIX .. 'log:parties', PREFIX .. 'log:configured'
local ORDER_US = 3000000  -- log/signed_log.py has it too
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

local function note_cause(tenant_key, cause, microbits)
  redis.call('HINCRBY', causes_key(tenant_key, 0), cause, integer(microbits))
  redis.call('EXPIRE', causes_key(tenant_key, 0), CAUSE_HOURS * 3600)
end

local function group_charge(microbits) return string.format('{"group_bits":%.6f}', microbits / 1e6) end

-- Usage for billing. A tenant has a hash for each day, with a field for each hour and
-- `UsageKey`, whose value is the `Counts` of usage.py.
local BLOCK_HOURS, USAGE_KEPT_S = 768, (400 + 32) * 86400
local REFUSAL_SLOT_US, REFUSALS = 5000000, 6
local RESERVED_TIER, GROUP_GENERATION, MICROSHARE_MINUTES = 'reserved', 'group', 8

local function usage_key(tenant_key, day) return tenant_key .. ':usage:' .. integer(day) end

local function recent_refusals_key(tenant_key, slot) return tenant_key .. ':refusals:' .. integer(slot) end

local function sum_counts(stored, more)
  local sums, zeros = {}, '0 0 0 0 0 0 0'
  if (more[MICROSHARE_MINUTES] or 0) > 0 then zeros = zeros .. ' 0' end
  for count in string.gmatch(stored or zeros, '%S+') do
    sums[#sums + 1] = integer(count + (more[#sums + 1] or 0))
  end
  return table.concat(sums, ' ')
end

-- Adds counts to a tenant's usage in one hour, and returns the field that holds them.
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

-- The kernel calls the next two when it charges. They write records, and give it nothing back.

local function note_charge(id, hold, used, outcome, causes, billed, at_us)
  if billed and hold.usage_key then add_usage(hold.tenant, cjson.decode(hold.usage_key), hold.hour, billed) end
  local charge = '{"charged":{"queries":%.0f,"tokens":%.0f,"microbits":%.0f}}'
  charge = string.format(charge, used.queries, used.tokens, used.microbits)
  if hold.group_microbits then charge = charge .. ',' .. group_charge(hold.group_microbits) end
  record(hold.tenant, generation_in(hold.usage_key), table.concat({hold.facts or '{}', outcome, charge}, ','), at_us, id)
  for cause, microbits in pairs(causes) do note_cause(hold.tenant, cause, microbits) end
end

local function note_group_refusal(tenant_key, microbits)
  local parts = args.facts .. ',{"event":"group_refusal"},' .. group_charge(microbits)
  record(tenant_key, generation_in(args.usage_key), parts, as_of, args.id)
end
