-- Holds and their leases. This is in every script, after the functions that write records.

local LEASES = PREFIX .. 'leases'
-- A tenant's record of early looks: the chance of a miss before any, and how many it averages over.
local FIRST_MISS_PPM, EARLY_LOOKS = 250000, 64

local function hold_key(id) return PREFIX .. 'hold:' .. id end

local function account_keys(hold) return {hold.tenant, hold.group} end

local function bury(id)
  redis.call('DEL', hold_key(id))
  redis.call('HSET', hold_key(id), 'closed', 1)
  redis.call('EXPIRE', hold_key(id), TOMBSTONE_S)
  redis.call('ZREM', LEASES, id)
end

-- Charges what was used, with its record, and returns the rest of the hold. It trusts `used`, which the
-- ingress keeps within the hold: `Purse` its bits, and `Inbox` its tokens.
local function close(id, hold, used, outcome, causes, billed, at_us)
  note_charge(id, hold, used, outcome, causes, billed, at_us)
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
