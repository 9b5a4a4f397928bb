-- Raises a hold to absolute totals, and renews its lease.
--
-- Bits are raised in full or not at all, and without them no tokens are. Tokens are raised as far as
-- the tenant's own bucket goes. A group gives all of those or none, since a part would show its balance.

local hold = open_hold(args.id)
if not hold then return {'closed'} end

local keys, accounts = account_keys(hold), {}
for i, key in ipairs(keys) do accounts[i] = load_account(key) end
local tenant, group = accounts[1], accounts[2]

local function refused(by_group, wait)
  renew(args.id, hold)
  return {'refused', hold.tokens, hold.microbits, 'microbits', by_group, wait}
end

local more = {
  microbits = math.max(0, args.microbits - hold.microbits),
  tokens = math.max(0, math.min(args.tokens - hold.tokens, balance(tenant, 'tokens'))),
}
-- The ingress asks again and again, and each fresh answer of the group's would be another look.
if hold.group_refused_tokens then more.tokens = 0 end

local look = hold.group_microbits and (more.microbits > 0 or more.tokens > 0) and args.group_look
local need = look and math.max(more.microbits + look.prices.room, look.dearest) or more.microbits
local wait = wait_for(tenant, 'microbits', need)
if wait then return refused(0, wait) end
if look and hold.group_refused then return refused(1, 0) end

local function groups_answer()
  if not group then return 'room' end
  wait = wait_for(group, 'microbits', more.microbits)
  return wait and 'microbits' or wait_for(group, 'tokens', more.tokens) and 'tokens' or 'room'
end

local answer, price
if look then
  answer, price = look_at_group(keys[1], tenant, look, groups_answer)
  hold.group_microbits = hold.group_microbits + price
  if answer == 'microbits' then hold.group_refused = 1 end
  if answer == 'tokens' then hold.group_refused_tokens = 1 end
else
  answer = groups_answer()
end
if answer == 'microbits' then return refused(1, look and 0 or wait) end
if answer == 'tokens' then more.tokens = 0 end

for r, amount in pairs(more) do
  for _, account in ipairs(accounts) do account[r .. ':held'] = account[r .. ':held'] + amount end
  hold[r] = hold[r] + amount
end
for i, key in ipairs(keys) do write_hash(key, accounts[i]) end
renew(args.id, hold)
return {'extended', hold.tokens, hold.microbits}
