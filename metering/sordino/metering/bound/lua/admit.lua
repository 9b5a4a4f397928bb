-- Holds all that a request claims, or nothing.

local function admitted(hold, tenant)
  return {'admitted', hold.delay_us, hold.cached_tokens,
    hold.hoped_tokens or 0, hold.miss_ppm or 0, hold.miss_us or 0, hold.load, unpack(balances(tenant))}
end

local repeated = open_hold(args.id)
if repeated then return admitted(repeated, load_account(repeated.tenant)) end
if redis.call('EXISTS', hold_key(args.id)) == 1 then return {'closed'} end

-- The prompt's tokens that a guarantee backs, and all that are in the tenant's history.
local function history_tokens(tenant_key, prompt)
  local key, backed, known = history_key(tenant_key, args.pool), 0, 0
  for _, digest in ipairs(prompt.block_digests) do
    local expires = redis.call('ZSCORE', key, digest)
    if not expires or tonumber(expires) <= as_of then break end
    if backed == known and backed < prompt.guaranteed_blocks then
      if redis.call('ZREVRANK', key, digest) < prompt.guaranteed_blocks then backed = backed + 1 end
    end
    known = known + 1
  end
  return backed * prompt.block_tokens, known * prompt.block_tokens
end

-- The twin of `Schedule.work_s`, since only this script knows how much counts as cached.
local function work_us(prompt, cached)
  local from, to = prompt.public_tokens + cached, prompt.public_tokens + prompt.tokens
  return (to - from) * prompt.token_us + prompt.pair_us * (to * to - from * from) / 2
end

-- The bucket that takes longest to refill, so that its retry time is good for all of them.
local function shortage(account, policy, needs)
  local limit, bits = account['microbits:limit'], needs.microbits
  local spared = math.min((policy.slots - slots_used(account)) * (args.spared or 0), math.floor(limit / 2), limit - bits)
  needs = {queries = needs.queries, tokens = needs.tokens, microbits = bits + math.max(0, spared)}
  local worst, worst_wait
  for _, r in ipairs(RESOURCES) do
    local wait = wait_for(account, r, needs[r])
    if wait == -1 then return r, wait end
    if wait and wait > (worst_wait or 0) then worst, worst_wait = r, wait end
  end
  if not worst and slots_used(account, args.tier) >= policy.slots then return 'slots', 1000000 end
  return worst, worst_wait
end

local accounts = {}
for i, policy in ipairs(args.accounts) do
  accounts[i] = load_account(policy.key)
  if adopt_limits(accounts[i], policy) then write_hash(policy.key, accounts[i]) end
end

local tenant, prompt = accounts[1], args.prompt
local CLOCK, COLD_CLOCK = of_tier(of_pool('prompt_clock', args.pool), args.tier), of_tier(of_pool('cold_clock', args.pool), args.tier)
local REFUSED_FOR, REFUSED_UNTIL = of_tier('group_refused_for', args.tier), of_tier('group_refused_until', args.tier)
local prompt_clock = tenant[CLOCK] or 0
local delay_us = prompt and math.max(0, prompt_clock - as_of - prompt.burst_us) or 0
local clock_is_full = prompt and delay_us > prompt.max_wait_us

-- The tenant's own reasons come first: a group's refusal tells of the other members.
local look, tenant_key = args.group_look, args.accounts[1].key
local needs = {queries = args.hold.queries, tokens = args.hold.tokens, microbits = args.hold.microbits}
if look then needs.microbits = math.max(needs.microbits + look.prices.room, look.dearest) end
local resource, wait = shortage(tenant, args.accounts[1], needs)
if args.tier == 'flex' and (resource == 'queries' or resource == 'tokens') and wait > 0 then
  -- What running requests only hold may come back, like their slots.
  local unspent = tenant[resource .. ':limit'] - tenant[resource .. ':spent']
  if unspent >= needs[resource] then resource, wait = 'slots', 1000000 end
end
if resource then return {'refused', resource, 0, wait} end
if clock_is_full and prompt.enforced then
  return {'refused', 'prompt_clock', 0, delay_us - prompt.max_wait_us}
end

-- Skip the early look when bits are short: it must leave those for the tenant's free slots, up to half
-- its bucket, and is not taken once half is spent. Its prices are fixed here, before any outcome.
local cached_tokens, hoped_tokens, miss_ppm = 0, 0, 0
if prompt then
  local known
  cached_tokens, known = history_tokens(tenant_key, prompt)
  local saving_us, more = work_us(prompt, cached_tokens) - work_us(prompt, known), prompt.early_microbits
  local is_worth_it = prompt.early_saving_us > 0 and saving_us >= prompt.early_saving_us
  local for_slots = (args.accounts[1].slots - slots_used(tenant, args.tier) - 1) * needs.microbits
  local kept = math.max((prompt.choices - 1) * needs.microbits, math.min(for_slots, tenant['microbits:limit'] / 2))
  local is_affordable = needs.microbits + more + kept <= balance(tenant, 'microbits')
    and 2 * tenant['microbits:spent'] <= tenant['microbits:limit']
    and not (accounts[2] and args.hold.microbits + more > args.accounts[2].limits.microbits)
  if is_worth_it and is_affordable then
    local least = math.ceil(1e6 * 2 ^ (-more / 1e6))
    hoped_tokens, miss_ppm = known, math.max(least, math.min(tenant[of_pool('miss_ppm', args.pool)] or FIRST_MISS_PPM, 1e6 - least))
    args.hold.microbits = args.hold.microbits + more
  end
end

if look then
  -- These two answers follow from the config and the tenant's own past, so they are free.
  for _, r in ipairs(RESOURCES) do
    if args.hold[r] > args.accounts[2].limits[r] then return {'refused', r, 1, -1} end
  end
  if (tenant[REFUSED_UNTIL] or 0) > as_of then return {'refused', tenant[REFUSED_FOR], 1, 0} end
end

local function groups_answer()
  if accounts[2] then resource, wait = shortage(accounts[2], args.accounts[2], args.hold) end
  return resource or 'room'
end

local group_microbits
if look then
  group_microbits = select(2, look_at_group(tenant_key, tenant, look, groups_answer))
else
  groups_answer()
end
if look and resource then
  write_hash(tenant_key, {[REFUSED_FOR] = resource, [REFUSED_UNTIL] = as_of + args.group_retry_us})
  note_group_refusal(tenant_key, group_microbits)
end
if resource then return {'refused', resource, 1, wait} end

-- Misses come together, as when a replica restarts. So a second clock runs as if every open hope
-- failed, and spaces out the times that they fall back to. A hit gives its part back.
local miss_us, hoped_us = 0, 0
if prompt and not clock_is_full then
  local lane_us = math.ceil(work_us(prompt, math.max(cached_tokens, hoped_tokens)) / prompt.lanes)
  local cold_clock = math.max(as_of, prompt_clock, tenant[COLD_CLOCK] or 0)
  tenant[CLOCK] = math.max(as_of, prompt_clock) + lane_us
  if hoped_tokens > 0 then
    miss_us = math.max(0, math.min(cold_clock - as_of - prompt.burst_us, prompt.max_wait_us) - delay_us)
    hoped_us = math.ceil(work_us(prompt, cached_tokens) / prompt.lanes) - lane_us
    tenant[COLD_CLOCK] = cold_clock + lane_us + hoped_us
  end
end

--include load
local load = note_load(tenant, prompt, delay_us)

for i, policy in ipairs(args.accounts) do
  local account = accounts[i]
  for _, r in ipairs(RESOURCES) do account[r .. ':held'] = account[r .. ':held'] + args.hold[r] end
  count_slot(account, args.tier, 1)
  write_hash(policy.key, account)
end

local hold = args.hold
hold.tenant, hold.group = args.accounts[1].key, args.accounts[2] and args.accounts[2].key
hold.lease_us, hold.delay_us, hold.cached_tokens = args.lease_us, delay_us, cached_tokens
hold.hoped_tokens, hold.miss_ppm, hold.miss_us, hold.hoped_us = hoped_tokens, miss_ppm, miss_us, hoped_us
hold.load, hold.facts, hold.tier, hold.pool = load, args.facts, args.tier, args.pool
hold.usage_key, hold.hour = args.usage_key, math.floor(as_of / HOUR_US)
hold.group_microbits = group_microbits  -- set only if the group's answers are looks
renew(args.id, hold)
return admitted(hold, tenant)
