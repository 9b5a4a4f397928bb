-- An account's balances net of open holds, its unspent bits, and its load. Writes nothing.

--include load

local account = load_account(args.key)
adopt_limits(account, args)
local answer = balances(account)
table.insert(answer, math.max(0, account['microbits:limit'] - account['microbits:spent']))
table.insert(answer, account.slots_used)
table.insert(answer, recent_load(account, account.slots_used))
local prompt_clock = account.prompt_clock
for field, value in pairs(account) do
  if field:match('^prompt_clock@') and not field:match(':flex$') then prompt_clock = math.max(prompt_clock, value) end
end
table.insert(answer, math.max(0, prompt_clock - as_of))
return answer
