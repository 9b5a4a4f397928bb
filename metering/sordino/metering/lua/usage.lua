-- One tenant's usage from the hour `first` to `last`, as JSON. Writes nothing.

local found = {}
for block = math.floor(args.first / BLOCK_HOURS), math.floor(args.last / BLOCK_HOURS) do
  local flat = redis.call('HGETALL', usage_key(args.key, block))
  for i = 1, #flat, 2 do
    local hour, generation = flat[i]:match('^(%d+) (%S*)')
    local is_wanted = tonumber(hour) >= args.first and tonumber(hour) <= args.last
    if is_wanted and generation == (args.generation or generation) then found[flat[i]] = flat[i + 1] end
  end
end

-- Refusals come in batches, whose times follow everyone's traffic. So a tenant sees its own only
-- once a whole slot has passed.
if args.generation then
  local current = math.floor(as_of / REFUSAL_SLOT_US)
  for slot = current - 1, math.floor(now / REFUSAL_SLOT_US) + 1 do
    for field, count in pairs(read_hash(recent_refusals_key(args.key, slot))) do
      local rest = found[field] and sum_counts(found[field], {[REFUSALS] = -count})
      found[field] = rest and rest:find('[1-9]') and rest or nil
    end
  end
end
return cjson.encode(found)
