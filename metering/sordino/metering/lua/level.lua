-- A pool's levels and loads. With `look` it seals ticks, and with `load` it notes a replica's.

--include levels

if args.look then seal_levels(args.bucket, args.look) end
local state, changes = read_levels()

if args.load then
  redis.call('HSET', args.loads, args.replica, cjson.encode({now, args.load}))
  redis.call('PEXPIRE', args.loads, integer(args.load_us / 1000))
end

local answer = {now, state.sealed or -1, state.balance or 0, cjson.encode(changes)}
local flat = redis.call('HGETALL', args.loads)
for i = 1, #flat, 2 do
  local posted = cjson.decode(flat[i + 1])
  if now - posted[1] > args.load_us then
    redis.call('HDEL', args.loads, flat[i])
  else
    table.insert(answer, flat[i])
    table.insert(answer, cjson.encode(posted[2]))
  end
end
return answer
