-- A pool's levels. With `prices` it seals ticks, and with `load` it notes a replica's.

local KEPT_CHANGES = 16

local state = read_hash(args.key)
local changes = cjson.decode(state.changes or '[[0,0]]')
local prices, tick = args.prices, math.floor(now / args.tick_us) + args.lead

if prices and tick > (state.sealed or -1) then
  -- Every tick is paid for, those in which no script ran too. A new config never fills the bucket.
  local idle = tick - 1 - (state.sealed or tick - 1)
  local balance = (state.balance or prices.size) + idle * (prices.refill - prices.stay)
  balance = math.min(prices.size, balance + prices.refill)
  if args.new ~= args.old and args.old == changes[#changes][2] and balance >= prices.change then
    balance = balance - prices.change
    table.insert(changes, {tick, args.new})
    if #changes > KEPT_CHANGES then table.remove(changes, 1) end
  else
    balance = balance - prices.stay
  end
  state = {sealed = tick, balance = balance, changes = cjson.encode(changes)}
  write_hash(args.key, state)
end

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
