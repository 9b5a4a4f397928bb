-- Folds entries into the directory's indexes. It follows indexing.lua.
--
-- A tenant's last contribution to the sums is taken out first, so folding it again changes nothing.

local SKEW_S = 600  -- readers drop a retiring budget by their own clocks

local function count(hash, field, more)
  if redis.call('HINCRBY', hash, field, more) <= 0 then redis.call('HDEL', hash, field) end
end

-- cjson would keep only 14 digits.
local function exact(number) return number and string.format('%.17g', number) or 'null' end

-- All that a tenant's bits depend on, apart from the config. False unless it stands on a template.
local function shape_of(entry)
  if entry.template == cjson.null or entry.state == 'removed' then return false end
  local own = cjson.decode(entry.overrides)
  return '[' .. cjson.encode(entry.template) .. ',' .. exact(own.bits) .. ',' .. exact(own.per) .. ']'
end

local function is_long_over(until_s) return until_s + SKEW_S < now / 1e6 end

-- Each budget once, as [until, bits, pools]. It lasts to a whole minute, so that many count as one.
local function retiring_of(entry)
  local pools, fields = {}, {}
  for _, each in ipairs(entry.retiring) do
    if not is_long_over(each[3]) then
      local budget = exact(each[2]) .. ' ' .. exact(each[3])
      pools[budget] = pools[budget] or {bits = each[2], until_s = math.ceil(each[3] / 60) * 60}
      table.insert(pools[budget], cjson.encode(each[1]))
    end
  end
  for _, each in pairs(pools) do
    table.sort(each)
    table.insert(fields, string.format('[%.0f,%s,[%s]]', each.until_s, exact(each.bits), table.concat(each, ',')))
  end
  return fields
end

local function add_to_sums(tenant, sign)
  if tenant.shape then count(SHAPES, tenant.shape, sign) end
  for _, field in ipairs(tenant.retiring) do count(RETIRING, field, sign) end
  if tenant.granted > 0 then redis.call('HINCRBY', INDEX, 'granted', integer(sign * tenant.granted)) end
end

-- Every ingress purges the caches that a tenant has left, whether it knew the tenant or not.
local function note_departure(name, old, new, revision)
  local template = cjson.decode(old.shape)[1]
  if new.shape and new.generation == old.generation and cjson.decode(new.shape)[1] == template then return end
  redis.call('ZADD', DEPARTURES, integer(revision), cjson.encode({name, template, integer(revision)}))
  redis.call('ZREMRANGEBYSCORE', DEPARTURES, '-inf', integer(now - HOUR_US))
end

local function fold_tenant(name, entry, revision)
  local old = counted(name)
  local new = {
    shape = shape_of(entry), generation = entry.generation,
    granted = entry.granted_microbits, retiring = retiring_of(entry)}
  add_to_sums(old, -1)
  add_to_sums(new, 1)
  redis.call('HSET', COUNTED, name, cjson.encode({new.shape, new.generation, integer(new.granted), new.retiring}))
  if new.shape then redis.call('ZADD', ENTRIES .. ':names', 0, name) else redis.call('ZREM', ENTRIES .. ':names', name) end
  if old.shape then note_departure(name, old, new, revision) end
  local public = name:match('^(.*)~' .. string.rep('%x', 16) .. '$')
  if public then redis.call('ZADD', ENTRIES .. ':aliases', 0, public .. '\0' .. name) end
  return #new.retiring > 0
end

-- A key is never deleted, and never changes its tenant.
local function fold_key(id, entry)
  redis.call('ZADD', ENTRIES .. ':keys', 0, id)
  if entry.tenant ~= cjson.null then redis.call('ZADD', ENTRIES .. ':tenant-keys', 0, entry.tenant .. '\0' .. id) end
end

-- Folds in the next batch of entries that the indexes lack. True if any of them was a tenant's.
local function fold()
  local flat, has_tenants, has_retiring = changed_after(indexed('revision'), '+inf'), false, false
  for i = 1, #flat, 2 do
    local kind, name = flat[i]:match('^(%a+):(.*)$')
    local entry = cjson.decode(redis.call('HGET', ENTRIES, flat[i]))
    if kind == 'key' then
      fold_key(name, entry)
    else
      has_tenants, has_retiring = true, fold_tenant(name, entry, tonumber(flat[i + 1])) or has_retiring
    end
  end
  for _, field in ipairs(has_retiring and redis.call('HKEYS', RETIRING) or {}) do
    if is_long_over(tonumber(field:match('%d+'))) then redis.call('HDEL', RETIRING, field) end
  end
  if #flat > 0 then redis.call('HSET', INDEX, 'revision', integer(tonumber(flat[#flat]))) end
  return has_tenants
end

-- Makes each change that is on its way check its ceilings again, since ADDED lacks some bits.
local function void_earlier_checks() redis.call('HSET', INDEX, 'unpriced', integer(indexed('revision'))) end
