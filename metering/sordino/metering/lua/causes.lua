-- What a tenant's bits went to, hour by hour. Writes nothing.

local hours = {}
for i = 1, CAUSE_HOURS do hours[i] = redis.call('HGETALL', causes_key(args.key, i - 1)) end
return hours
