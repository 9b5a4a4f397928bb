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

local entry = not args.generation and directory_entry(args.name)
local latest = holder_of(entry and entry.generation)

-- Earlier releases numbered no holders, and gave each only a generation of its own. The last of those
-- is holder 0, and its entry shows which generation it had, unless such a release removed it.
local first = latest > 0 and directory_entry(args.name .. '~former-1') or latest == 0 and entry
local firsts = first and (first.state == 'removed' and first.generation:match('^(.*)~') or first.state ~= 'removed' and first.generation)

local function holder_with(generation)
  local is_earlier = firsts and holder_of(generation) == 0 and generation ~= firsts and generation ~= first.generation
  return is_earlier and -1 or holder_of(generation)
end

local found, fields = {}, 0

-- The operator's view notes which generations are former holders', and may ask for one holder.
local function is_wanted(field)
  local hour, generation, tier = field:match('^(%d+) (%S*) (%S*)')
  if args.generation then
    -- When a minute of a reservation is billed follows the front's load. So its hour must be over.
    local is_open = tier == RESERVED_TIER and (hour + 1) * HOUR_US > as_of
    return generation == args.generation and not is_open
  end
  if generation == GROUP_GENERATION then return not args.holder end
  local holder = holder_with(generation)
  if holder ~= latest or args.holder then
    found.former = found.former or {}
    found.former[generation] = holder
  end
  return args.has_every_holder or holder == (args.holder or latest)
end

for day = args.first, args.last do
  if fields >= MOST_FIELDS then return {cjson.encode(found), day} end
  local flat = redis.call('HGETALL', usage_key(args.key, day))
  for i = 1, #flat, 2 do
    local field, counts = flat[i], flat[i + 1]
    if hidden[field] then counts = sum_counts(counts, {[REFUSALS] = -hidden[field]}) end
    if counts:find('[1-9]') and is_wanted(field) then
      found[field], fields = counts, fields + 1
    end
  end
end
return {cjson.encode(found)}
