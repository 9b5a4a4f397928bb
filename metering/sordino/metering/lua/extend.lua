-- Raises a hold's bits to an absolute total, in full or not at all, and renews its lease.

local hold = open_hold(args.id)
if not hold then return {'closed'} end

local raise, keys, accounts = math.max(0, args.microbits - hold.microbits), account_keys(hold), {}
for i, key in ipairs(keys) do
  accounts[i] = load_account(key)
  local wait = wait_for(accounts[i], 'microbits', raise)
  if wait then
    renew(args.id, hold)
    return {'refused', hold.microbits, 'microbits', i - 1, wait}
  end
end

for i, key in ipairs(keys) do
  accounts[i]['microbits:held'] = accounts[i]['microbits:held'] + raise
  write_hash(key, accounts[i])
end
hold.microbits = hold.microbits + raise
renew(args.id, hold)
return {'extended', hold.microbits}
