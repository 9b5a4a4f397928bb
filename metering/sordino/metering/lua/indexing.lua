-- Reads the directory's entries and its indexes. folding.lua writes the indexes.
--
-- `revision` in INDEX says how far they reach. COUNTED holds what each tenant has put into the sums.

local ENTRIES = PREFIX .. 'directory'
local REVISIONS, ADAPTERS = ENTRIES .. ':revisions', ENTRIES .. ':adapters'
local INDEX, COUNTED, ADDED = ENTRIES .. ':index', ENTRIES .. ':counted', ENTRIES .. ':added'
local SHAPES, RETIRING = ENTRIES .. ':shapes', ENTRIES .. ':retiring'
local DEPARTURES = ENTRIES .. ':departures'
local BATCH = 200

local function indexed(field) return tonumber(redis.call('HGET', INDEX, field) or 0) end

local function counted(name)
  local stored = redis.call('HGET', COUNTED, name)
  local shape, generation, granted, retiring = unpack(stored and cjson.decode(stored) or {false, '', 0, {}})
  return {shape = shape, generation = generation, granted = tonumber(granted), retiring = retiring}
end

local function changed_after(revision, up_to)
  return redis.call('ZRANGEBYSCORE', REVISIONS, '(' .. integer(revision), up_to, 'WITHSCORES', 'LIMIT', 0, BATCH)
end

-- False until index.lua has migrated every entry that was stored without the indexes.
local function is_indexed()
  return redis.call('ZCOUNT', REVISIONS, '(' .. integer(indexed('revision')), '+inf') == 0
end

-- An entry as readers get it: name, revision, value, adapters. One that is absent has revision 0.
local function row(name, revision)
  local value, adapters = redis.call('HGET', ENTRIES, name), redis.call('HGET', ADAPTERS, name)
  return {name, tonumber(revision or 0), value or '', adapters or ''}
end
