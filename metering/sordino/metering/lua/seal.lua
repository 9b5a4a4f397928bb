-- Moves signed records from the queue to the log, unless another Meter has got there first.

local HEAD, LOG = PREFIX .. 'log:head', PREFIX .. 'log'
if (redis.call('GET', HEAD) or '') ~= args.head then return 0 end
-- This comes first: over maxmemory, Redis refuses a script whose first write could take more memory.
redis.call('LTRIM', PREFIX .. 'log:unsealed', #args.sealed, -1)
for _, each in ipairs(args.sealed) do redis.call('XADD', LOG, each.id, unpack(each.fields)) end
for chain, head in pairs(args.heads) do redis.call('HSET', PREFIX .. 'log:heads', chain, head) end
redis.call('SET', HEAD, args.new_head)
return 1
