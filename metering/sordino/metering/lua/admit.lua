-- Holds everything that a request may use, or nothing.

local function admitted(hold, tenant)
  local answer = {'admitted', hold.delay_us, hold.cached_tokens, hold.load}
  for _, r in ipairs(RESOURCES) do table.insert(answer, math.max(0, balance(tenant, r))) end
  return answer
end

local repeated = open_hold(args.id)
if repeated then return admitted(repeated, load_account(repeated.tenant)) end
if redis.call('EXISTS', hold_key(args.id)) == 1 then return {'closed'} end

local function expected_cached_tokens(tenant_key, prompt)
  local blocks = 0
  for _, digest in ipairs(prompt.block_digests) do
    local expires = redis.call('ZSCORE', history_key(tenant_key), digest)
    if not expires or tonumber(expires) <= now then break end
    blocks = blocks + 1
  end
  return blocks * prompt.block_tokens
end

-- The bucket that takes longest to refill, so that its retry time is good for all of them.
local function shortage(account, policy, needs)
  local worst, worst_wait
  for _, r in ipairs(RESOURCES) do
    local wait = wait_for(account, r, needs[r])
    if wait == -1 then return r, wait end
    if wait and wait > (worst_wait or 0) then worst, worst_wait = r, wait end
  end
  if not worst and account.slots_used >= policy.slots then return 'slots', 1000000 end
  return worst, worst_wait
end

local accounts = {}
for i, policy in ipairs(args.accounts) do
  accounts[i] = load_account(policy.key)
  if adopt_limits(accounts[i], policy) then write_hash(policy.key, accounts[i]) end
end

local tenant, prompt = accounts[1], args.prompt
local delay_us = prompt and math.max(0, tenant.prompt_clock - now) or 0
local clock_is_full = prompt and delay_us > prompt.max_wait_us

-- The tenant's own reasons come first: a group's refusal tells of the other members.
local look, tenant_key = args.group_look, args.accounts[1].key
local needs = {queries = args.hold.queries, tokens = args.hold.tokens, microbits = args.hold.microbits}
if look then needs.microbits = math.max(needs.microbits + look.room, look.refusal) end
local resource, wait = shortage(tenant, args.accounts[1], needs)
if resource then return {'refused', resource, 0, wait} end
if clock_is_full and prompt.enforced then
  return {'refused', 'prompt_clock', 0, delay_us - prompt.max_wait_us}
end

if look then
  -- These two answers follow from the config and the tenant's own past, so they are free.
  for _, r in ipairs(RESOURCES) do
    if args.hold[r] > args.accounts[2].limits[r] then return {'refused', r, 1, -1} end
  end
  if (tenant.group_refused_until or 0) > now then return {'refused', tenant.group_refused_for, 1, 0} end
end
if accounts[2] then resource, wait = shortage(accounts[2], args.accounts[2], args.hold) end
if look then charge_group_look(tenant_key, tenant, resource and look.refusal or look.room) end
if look and resource then
  tenant.group_refused_for, tenant.group_refused_until = resource, now + look.remembered_us
  write_hash(tenant_key, tenant)
  record(tenant_key, args.facts .. ',{"event":"group_refusal"},' .. group_charge(look.refusal))
end
if resource then return {'refused', resource, 1, wait} end

local cached_tokens = prompt and expected_cached_tokens(tenant_key, prompt) or 0
if prompt and not clock_is_full then
  local work_us = (prompt.tokens - cached_tokens) * prompt.token_us
  tenant.prompt_clock = now + delay_us + math.ceil(work_us / prompt.lanes)
end

local streams = tenant.slots_used + 1
local busy_lanes = delay_us > 0 and math.min(prompt.lanes, streams) or 0
local load = recent_load(tenant, streams + busy_lanes * (prompt and prompt.lane_streams or 0))

for i, policy in ipairs(args.accounts) do
  local account = accounts[i]
  for _, r in ipairs(RESOURCES) do account[r .. ':held'] = account[r .. ':held'] + args.hold[r] end
  account.slots_used = account.slots_used + 1
  write_hash(policy.key, account)
end

local hold = args.hold
hold.tenant, hold.group = args.accounts[1].key, args.accounts[2] and args.accounts[2].key
hold.lease_us, hold.delay_us, hold.cached_tokens = args.lease_us, delay_us, cached_tokens
hold.load, hold.facts = load, args.facts
if look then hold.room, hold.refusal, hold.group_microbits = look.room, look.refusal, look.room end
renew(args.id, hold)
return admitted(hold, tenant)
