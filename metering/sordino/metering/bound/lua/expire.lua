-- Charges in full the holds whose lease has run out, a batch at a time.

local lapsed = redis.call('ZRANGEBYSCORE', LEASES, '-inf', now, 'LIMIT', 0, args.batch)
for _, id in ipairs(lapsed) do
  if not open_hold(id) then redis.call('ZREM', LEASES, id) end
end
return #lapsed
