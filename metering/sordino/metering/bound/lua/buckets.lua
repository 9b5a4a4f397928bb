-- Comes first in every script. `now` (Redis's clock, in microseconds), `FORMAT`, `PREFIX` and `args` are
-- already defined. Functions named `note_...` are outside the kernel. They keep records, and move no balance.
--
-- A bucket stores what was spent and has not yet drained away, never a balance. So no restart
-- or change of limits can refill it, and only a grant, which is negative spending, can lift its
-- balance plus holds above its size.

local stored_format = redis.call('GET', 'sordino:format')
if stored_format and stored_format ~= FORMAT then
  return redis.error_reply('The ledger is in format ' .. stored_format .. ', not ' .. FORMAT)
end

local RESOURCES = {'queries', 'tokens', 'microbits'}
local HOUR_US = 3600000000
-- Longer than any call can stay in flight, so a late repeat finds its hold closed.
local TOMBSTONE_S = 600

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

-- A tenant's only pool is nil in the same way.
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

local function balances(account)
  local left = {}
  for i, r in ipairs(RESOURCES) do left[i] = math.max(0, balance(account, r)) end
  return left
end

-- Nil if the amount fits now, -1 if it never will, else the microseconds until it should.
local function wait_for(account, r, amount)
  local limit, missing = account[r .. ':limit'], amount - balance(account, r)
  if amount == 0 or missing <= 0 then return nil end
  if amount > limit then return -1 end
  local refill_us = math.ceil(missing * account.per_us / limit)
  return math.max(1, account[r .. ':since'] + refill_us - as_of)
end
