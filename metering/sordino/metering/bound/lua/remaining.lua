-- An account's balances, net of its open holds. Writes nothing.

local account = load_account(args.key)
adopt_limits(account, args)
return balances(account)
