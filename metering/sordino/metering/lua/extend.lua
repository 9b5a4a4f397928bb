-- Raises a hold's bits to an absolute total, in full or not at all, and renews its lease.

local hold = open_hold(args.id)
if not hold then return {'closed'} end

local raise, keys, accounts = math.max(0, args.microbits - hold.microbits), account_keys(hold), {}
for i, key in ipairs(keys) do accounts[i] = load_account(key) end

local function refused(by_group, wait)
  renew(args.id, hold)
  return {'refused', hold.microbits, 'microbits', by_group, wait}
end

local is_look = raise > 0 and hold.refusal
local need = is_look and math.max(raise + hold.room, hold.refusal) or raise
local wait = wait_for(accounts[1], 'microbits', need)
if wait then return refused(0, wait) end
-- The ingress asks again and again, and each fresh answer would be another look.
if is_look and hold.group_refused then return refused(1, 0) end

wait = accounts[2] and wait_for(accounts[2], 'microbits', raise)
if is_look then
  local price = wait and hold.refusal or hold.room
  charge_group_look(keys[1], accounts[1], price)
  write_hash(keys[1], accounts[1])
  hold.group_microbits, hold.group_refused = hold.group_microbits + price, wait and 1 or nil
end
if wait then return refused(1, is_look and 0 or wait) end

for i, key in ipairs(keys) do
  accounts[i]['microbits:held'] = accounts[i]['microbits:held'] + raise
  write_hash(key, accounts[i])
end
hold.microbits = hold.microbits + raise
renew(args.id, hold)
return {'extended', hold.microbits}
