-- Moves signed records from the queue to the log, unless another Meter has got there first.

local HEAD, LOG = PREFIX .. 'log:head', PREFIX .. 'log'
if (redis.call('GET', HEAD) or '') ~= args.head then return 0 end
-- Over maxmemory, Redis refuses a script whose first write could take more memory.
redis.call('XTRIM', LOG, 'MAXLEN', integer(args.max_records))
for _, each in ipairs(args.sealed) do redis.call('XADD', LOG, each.id, unpack(each.fields)) end
for tenant, head in pairs(args.heads) do redis.call('HSET', PREFIX .. 'log:heads', tenant, head) end
if #args.sealed > 0 then
  redis.call('LTRIM', PREFIX .. 'log:unsealed', #args.sealed, -1)
  redis.call('SET', HEAD, args.new_head)
end
redis.call('XTRIM', LOG, 'MAXLEN', integer(args.max_records))
-- The newest record always stays, so that an empty log is a damaged one.
local oldest_ms = math.max(0, math.min(now / 1000 - args.retain_ms, args.head_ms))
redis.call('XTRIM', LOG, 'MINID', integer(oldest_ms))
return 1
