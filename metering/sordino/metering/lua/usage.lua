-- One tenant's usage from the day `first` to `last`, as JSON, and the day that it stopped before,
-- if there was too much for one call. Writes nothing.

local MOST_FIELDS = 4000

-- Refusals come in batches, whose times follow everyone's traffic. So a tenant sees its own only
-- once a whole slot has passed.
local hidden = {}
if args.generation then
  for slot = math.floor(as_of / REFUSAL_SLOT_US) - 1, math.floor(now / REFUSAL_SLOT_US) + 1 do
    for field, count in pairs(read_hash(recent_refusals_key(args.key, slot))) do
      hidden[field] = (hidden[field] or 0) + count
    end
  end
end

local found, fields = {}, 0
for day = args.first, args.last do
  if fields >= MOST_FIELDS then return {cjson.encode(found), day} end
  local flat = redis.call('HGETALL', usage_key(args.key, day))
  for i = 1, #flat, 2 do
    local field, counts = flat[i], flat[i + 1]
    if hidden[field] then counts = sum_counts(counts, {[REFUSALS] = -hidden[field]}) end
    if counts:find('[1-9]') and (not args.generation or field:match('^%d+ (%S*)') == args.generation) then
      found[field], fields = counts, fields + 1
    end
  end
end
return {cjson.encode(found)}
