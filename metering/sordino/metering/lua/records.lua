-- A page of the log. Each entry comes with the signed gaps that stand before it.

local entries = redis.call('XRANGE', PREFIX .. 'log', args.start, '+', 'COUNT', args.batch)
for _, entry in ipairs(entries) do entry[3] = redis.call('HGET', PREFIX .. 'log:gaps', entry[1]) or '' end
return entries
