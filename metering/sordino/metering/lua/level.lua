-- A pool's levels and loads. It may also change the level, lease a cover, or note a replica's load.

-- Up to version 0.2, the bucket was as of the tick `sealed`, and a tick lasted 100 ms.
local sealed = redis.call('HGET', args.key, 'sealed')
if sealed then
  redis.call('HSET', args.key, 'paid_tick', integer(math.ceil(sealed * 100000 / args.tick_us)))
  redis.call('HDEL', args.key, 'sealed')
end

--include levels

if args.change then change_level(args.look, args.change) end
local covered_until = args.cover_id and lease_cover(args.cover_id) or -1

-- Loads last a second, so they are kept out of the append-only file, and wait for no disk.
redis.set_repl(redis.REPL_NONE)

if args.load then
  redis.call('HSET', args.loads, args.replica, cjson.encode({now, args.load}))
  redis.call('PEXPIRE', args.loads, integer(args.load_us / 1000))
end

local answer = {now, tick, math.floor(purse.left), covered_until, cjson.encode(changes)}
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
