-- A pool's levels. Each tick is one look, which the pool's own bucket pays for. A tick with no
-- change needs no script: its price is taken out of the refill. `args.bucket` is `LevelPrices`.

local KEPT_CHANGES = 16

-- A tick that a reader was told is closed must stay so, even if the clock goes back. This write goes
-- to no disk, but a Redis that has become a replica refuses it.
local tick = math.max(math.floor(now / args.tick_us), tonumber(redis.call('GET', args.closed) or 0))
redis.set_repl(redis.REPL_NONE)
redis.call('SET', args.closed, integer(tick), 'EX', 3600)
redis.set_repl(redis.REPL_ALL)

local bucket, state = args.bucket, read_hash(args.key)
local changes = cjson.decode(state.changes or '[[0,0]]')
local paid_tick = state.paid_tick or tick
local saved = (state.balance or bucket.size) + math.max(0, tick - paid_tick) * bucket.saving
-- Covers that are out take up room in the bucket, so together they never exceed its size.
local purse = {left = math.min(saved, bucket.size - bucket.cover * redis.call('ZCARD', args.covers))}

local function save()
  local paid = math.max(tick, paid_tick)
  write_hash(args.key, {paid_tick = paid, balance = purse.left, changes = cjson.encode(changes)})
end

-- Sets the level of the tick at the lead, if its outcome was worked out for what holds there.
local function change_level(look, change)
  local at, latest = tick + args.lead, changes[#changes][1]
  if latest ~= change.after or at <= latest or at < change.from or at >= change.before then return end
  if change.outcome == '' or not covers(purse, look.dearest) then return end
  take(purse, look, function() return change.outcome end)
  table.insert(changes, {at, change.level, change.thrift})
  if #changes > KEPT_CHANGES then table.remove(changes, 1) end
  save()
end

-- Sells an ingress the price of one late change, or renews it. Returns its last tick, or -1.
local function lease_cover(id)
  local expired = redis.call('ZREMRANGEBYSCORE', args.covers, '-inf', integer(tick - 1))
  local price = redis.call('ZSCORE', args.covers, id) and 0 or bucket.cover
  -- Changes come first, also in a bucket that a new config has made smaller.
  local has_room = bucket.size - bucket.cover * redis.call('ZCARD', args.covers) >= bucket.spared
  local is_leased = has_room and (price == 0 or covers(purse, price + bucket.spared))
  if is_leased then
    purse.left = purse.left - price
    redis.call('ZADD', args.covers, integer(tick + args.lease_ticks), id)
  end
  if is_leased or expired > 0 then save() end
  return is_leased and tick + args.lease_ticks or -1
end
