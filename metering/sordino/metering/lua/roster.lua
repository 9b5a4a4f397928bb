-- Brings the roster, which has the names in the config, into line with `members`.
-- Returns the tenants whose entries must change first, each as its kind of change and its name.
-- `is_whole`: `members` is all of a config. `adoption`: a key that has the cluster's last config.

local GENERATIONS = PREFIX .. 'directory:generations'
local ADOPTION_KEPT_S = 400 * 86400

-- An earlier release kept no roster. Whoever is in the first config has been there all along.
local is_first = redis.call('HEXISTS', ROSTER, '') == 0
if is_first and not args.is_whole then return {} end
-- Whatever has changed since this cluster took on this config is another cluster's doing, and newer.
if args.adoption and redis.call('GET', args.adoption) == args.digest then return {} end
-- The last config holds no longer, even if this one is never taken on in full.
if args.adoption then redis.call('DEL', args.adoption) end

local function split(member) return member:match('^([%a_]+):(.*)$') end

local function is_made_at_run_time(entry) return entry and entry.template ~= cjson.null end

local pending, parties = {}, {}

-- True if the name needs no new holder.
local function is_ready(name, is_listed)
  local entry, key = directory_entry(name), args.tenant_keys[name]
  local is_anothers = entry and (is_made_at_run_time(entry) or entry.state == 'removed')
  if is_first and is_anothers then
    table.insert(pending, {'stays', name})
  elseif not is_first and (is_anothers or not is_listed and (entry or redis.call('HEXISTS', COUNTS, key) == 1)) then
    table.insert(pending, {'arrives', name})
  else
    table.insert(parties, chain_key(key, entry and entry.generation))
    return true
  end
  return false
end

for member, levels in pairs(args.members) do
  local kind, name = split(member)
  local listed = redis.call('HGET', ROSTER, member)
  if kind == 'template' then table.insert(parties, member) end
  if (kind ~= 'tenant' or is_ready(name, listed)) and listed ~= levels and (args.is_whole or not listed) then
    keep_levels(member, member)
    redis.call('HSET', ROSTER, member, levels)
    if not (listed or is_first) and (kind == 'service' or kind == 'cache_group') then
      redis.call('HINCRBY', GENERATIONS, member, 1)
    end
  end
end

for _, member in ipairs(args.is_whole and redis.call('HKEYS', ROSTER) or {}) do
  if member ~= '' and not args.members[member] then
    local kind, name = split(member)
    local entry = kind == 'tenant' and directory_entry(name)
    if kind == 'tenant' and not is_made_at_run_time(entry) and not (entry and entry.state == 'removed') then
      table.insert(pending, {'leaves', name})
    else
      keep_levels(member, member)
      redis.call('HDEL', ROSTER, member)
    end
  end
end

if args.is_whole and #pending == 0 then
  redis.call('HSET', ROSTER, '', 1)
  if args.adoption then redis.call('SET', args.adoption, args.digest, 'EX', ADOPTION_KEPT_S) end
  -- Each has its share of the log from the start, or others could tell when it first called.
  redis.call('DEL', CONFIGURED_PARTIES)
  for _, party in ipairs(parties) do
    redis.call('SADD', CONFIGURED_PARTIES, party)
    redis.call('HSETNX', PARTIES, party, 0)
  end
end
return pending
