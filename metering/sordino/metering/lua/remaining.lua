-- An account's balances, net of open holds. Writes nothing.

local account, balances = load_account(args.key), {}
adopt_limits(account, args)
for i, r in ipairs(RESOURCES) do balances[i] = math.max(0, balance(account, r)) end
return balances
