-- A pool's levels. Each tick's level is one look, which the pool's own bucket pays for.

local KEPT_CHANGES = 16

local function read_levels()
  local state = read_hash(args.key)
  return state, cjson.decode(state.changes or '[[0,0]]')
end

-- Sets every level up to the lead. The last is `args.new`, if it is still open and paid for.
-- Whoever chooses the level calls this, with `LevelPrices` and `LEAD_TICKS` from levels.py.
local function seal_levels(bucket, look)
  local state, changes = read_levels()
  local tick, stay = math.floor(now / args.tick_us) + args.lead, look.prices['0']
  if tick <= (state.sealed or -1) then return end
  -- Every tick is paid for, those in which no script ran too. A new config never fills the bucket.
  local idle = tick - 1 - (state.sealed or tick - 1)
  local saved = (state.balance or bucket.size) + idle * (bucket.refill - stay)
  local purse = {left = math.min(bucket.size, saved + bucket.refill)}
  local function steps_up()
    return tostring(args.old == changes[#changes][2] and (args.new - args.old) % args.levels or 0)
  end
  if not covers(purse, look.dearest) then
    purse.left = purse.left - stay  -- no look is taken, and the level stays
  elseif take(purse, look, steps_up) ~= '0' then
    table.insert(changes, {tick, args.new})
    if #changes > KEPT_CHANGES then table.remove(changes, 1) end
  end
  write_hash(args.key, {sealed = tick, balance = purse.left, changes = cjson.encode(changes)})
end
