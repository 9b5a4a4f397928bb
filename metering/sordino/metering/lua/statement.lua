-- An account's balances net of open holds, its unspent bits, and its load. Writes nothing.

local account, answer = load_account(args.key), {}
adopt_limits(account, args)
for i, r in ipairs(RESOURCES) do answer[i] = math.max(0, balance(account, r)) end
table.insert(answer, math.max(0, account['microbits:limit'] - account['microbits:spent']))
table.insert(answer, account.slots_used)
table.insert(answer, recent_load(account, account.slots_used))
table.insert(answer, math.max(0, account.prompt_clock - as_of))
return answer
