-- Shares out the log's room. retention.py has the rule, and `args.step` names the function to run.
--
-- Each record is in one chain, and each chain in one party. SIZES has the parties by their number of
-- records, and each party has such a set of its chains. Each chain has a list of its entries' ids.

local LOG = PREFIX .. 'log'
local SIZES, CHAINS, GAPS, DOOMED = LOG .. ':sizes', LOG .. ':chains', LOG .. ':gaps', LOG .. ':doomed'
local OWN_PARTIES = 2  -- the operator's and the flags', which are not in PARTIES
local BATCH, DOOM_BATCH = 200, 32

local function ids_key(chain) return LOG .. ':ids:' .. chain end

local function chains_key(party) return SIZES .. ':' .. party end

local function split_id(id)
  local ms, seq = id:match('^(%d+)-(%d+)$')
  return tonumber(ms), tonumber(seq)
end

local function seq_of(id) return select(2, split_id(id)) end

local function line_of(entry) return entry[2][2] end

-- As store.py's `redis_key`.
local function tenant_key_of(name)
  local encoded = name:gsub('[^A-Za-z0-9_.~-]', function(byte) return string.format('%%%02X', byte:byte()) end)
  return PREFIX .. 'tenant:' .. encoded
end

-- Among chains of one length, the one with the oldest record counts as the longest.
local function resize(party, chain, more)
  local oldest = redis.call('LINDEX', ids_key(chain), 0)
  if oldest then
    local age = 1 - split_id(oldest) / 2 ^ 43
    redis.call('ZADD', chains_key(party), redis.call('LLEN', ids_key(chain)) + age, chain)
  else
    redis.call('ZREM', chains_key(party), chain)
  end
  if tonumber(redis.call('ZINCRBY', SIZES, more, party)) <= 0 then redis.call('ZREM', SIZES, party) end
end

-- How many records each of a party's chains is sure to keep. No traffic changes it.
local function share_of(party)
  local places, chains = 1, tonumber(redis.call('HGET', PARTIES, party) or 1)
  while places < chains do places = 2 * places end
  local room = tonumber(redis.call('HGET', ROOM, 'max_records') or 2 ^ 52) - 1
  return math.floor(room / (redis.call('HLEN', PARTIES) + OWN_PARTIES) / places)
end

-- A tenant's chain: its `party`, the last record that is `beyond` its share, and the last that an
-- `earlier` release wrote.
local function read_chain(chain)
  return cjson.decode(redis.call('HGET', CHAINS, chain) or '{"beyond":0,"earlier":0}')
end

-- The tenants of one template are one party, however many a service key makes.
local function party_now(name, holder, chain)
  local entry = directory_entry(name)
  if entry and holder_of(entry.generation) ~= holder then return nil end
  if entry and entry.template ~= cjson.null then return 'template:' .. entry.template end
  return chain
end

-- Returns its chain, and either its party or, if the chain is a tenant's, the record.
local function classify(entry)
  local is_whole, record = pcall(cjson.decode, line_of(entry))
  if not is_whole or type(record) ~= 'table' then return 'operator', 'operator' end
  if type(record.tenant) == 'string' then
    if (tonumber(record.tenant_seq) or 0) == 0 then return 'flags:' .. record.tenant, 'flags' end
    return chain_key(tenant_key_of(record.tenant), record.generation), nil, record
  end
  if type(record.key_id) == 'string' then return 'key:' .. record.key_id, 'flags' end
  return 'operator', 'operator'
end

local function change_party(chain, state, party)
  local size = redis.call('LLEN', ids_key(chain))
  if state.party then
    resize(state.party, chain, -size)
    redis.call('ZREM', chains_key(state.party), chain)
  end
  redis.call('HINCRBY', PARTIES, party, 1)
  resize(party, chain, size)
  state.party = party
end

-- Returns the chain's party. What was once beyond a share stays so, although the share may grow.
local function note_tenants_record(chain, record)
  local state = read_chain(chain)
  local party = party_now(record.tenant, holder_of(record.generation), chain) or state.party or chain
  local share = state.party and share_of(state.party) or math.huge
  if party ~= state.party then change_party(chain, state, party) end
  state.beyond = math.max(state.beyond, record.tenant_seq - math.min(share, share_of(party)))
  if not record.generation then state.earlier = record.tenant_seq end
  redis.call('HSET', CHAINS, chain, cjson.encode(state))
  return party
end

-- Takes in the next entries but the newest, which always stays, so that an empty log is a damaged
-- one. True if there are no more.
local function index()
  local last = redis.call('HGET', ROOM, 'indexed')
  local entries = redis.call('XRANGE', LOG, last and '(' .. last or '-', '+', 'COUNT', BATCH)
  for i = 1, #entries - 1 do
    local chain, party, record = classify(entries[i])
    party = party or note_tenants_record(chain, record)
    redis.call('RPUSH', ids_key(chain), entries[i][1])
    resize(party, chain, 1)
  end
  if #entries > 1 then redis.call('HSET', ROOM, 'indexed', entries[#entries - 1][1]) end
  return #entries < BATCH
end

local function forget(entry)
  local chain, party = classify(entry)
  local count, oldest = 0, redis.call('LINDEX', ids_key(chain), 0)
  while oldest and seq_of(oldest) <= seq_of(entry[1]) do
    redis.call('LPOP', ids_key(chain))
    count, oldest = count + 1, redis.call('LINDEX', ids_key(chain), 0)
  end
  party = party or read_chain(chain).party
  if not party then return end
  resize(party, chain, -count)
  -- A tenant that has left the config has a share until its last record has gone.
  if party == chain and not oldest and redis.call('SISMEMBER', CONFIGURED_PARTIES, party) == 0 then
    redis.call('HDEL', PARTIES, party)
    redis.call('HDEL', CHAINS, chain)
  end
end

-- Removes the next entries that are past their time. True if there are no more.
local function expire()
  local indexed, last_ms = redis.call('HGET', ROOM, 'indexed'), math.floor(now / 1000 - args.retain_ms) - 1
  if not indexed or last_ms < 0 then return true end
  local entries = redis.call('XRANGE', LOG, '-', last_ms < split_id(indexed) and integer(last_ms) or indexed, 'COUNT', BATCH)
  for _, entry in ipairs(entries) do
    forget(entry)
    redis.call('XDEL', LOG, entry[1])
    redis.call('HDEL', GAPS, entry[1])
  end
  return #entries < BATCH
end

-- Picks the oldest record of the largest party's longest chain, for as long as there are too many.
local function doom()
  local doomed = redis.call('LLEN', DOOMED)
  for _ = 1, math.min(DOOM_BATCH, redis.call('XLEN', LOG) - args.max_records) - doomed do
    local party = redis.call('ZRANGE', SIZES, -1, -1)[1]
    if not party then return end
    local chain = redis.call('ZRANGE', chains_key(party), -1, -1)[1]
    redis.call('RPUSH', DOOMED, redis.call('LPOP', ids_key(chain)))
    resize(party, chain, -1)
  end
end

local steps = {}

-- Returns whether the log has been gone through, the number of removals so far, how many entries are
-- doomed, and for each that is still there: its id, line and gaps, and the next entry's id and gaps.
function steps.choose()
  -- Over maxmemory, Redis refuses a script whose first write could take more memory.
  redis.call('DEL', PREFIX .. 'ping')
  for _, name in ipairs({'max_records', 'retain_ms'}) do
    if redis.call('HGET', ROOM, name) ~= integer(args[name]) then redis.call('HSET', ROOM, name, integer(args[name])) end
  end
  local is_indexed, is_expired = index(), expire()
  if is_indexed and is_expired then doom() end
  local ids, found = redis.call('LRANGE', DOOMED, 0, -1), {}
  for _, id in ipairs(ids) do
    local entry, following = unpack(redis.call('XRANGE', LOG, id, '+', 'COUNT', 2))
    if following and entry[1] == id then
      local gaps = redis.call('HMGET', GAPS, id, following[1])
      table.insert(found, {id, line_of(entry), gaps[1] or '', following[1], gaps[2] or ''})
    end
  end
  return {is_indexed and is_expired and 1 or 0, redis.call('HGET', ROOM, 'removals') or '0', #ids, found}
end

-- Puts signed gaps in place of the doomed entries, unless another Meter has got there first.
function steps.remove()
  if (redis.call('HGET', ROOM, 'removals') or '0') ~= args.removals then return 0 end
  redis.call('LTRIM', DOOMED, args.doomed, -1)
  for _, id in ipairs(args.ids) do
    redis.call('XDEL', LOG, id)
    redis.call('HDEL', GAPS, id)
  end
  for id, gaps in pairs(args.gaps) do
    if #redis.call('XRANGE', LOG, id, id) == 1 then redis.call('HSET', GAPS, id, gaps) end
  end
  return redis.call('HINCRBY', ROOM, 'removals', 1)
end

-- Returns the fields of retention.py's `Share`. With no `holder`, they are the name's latest one's.
function steps.share()
  local entry = directory_entry(args.tenant)
  local holder = args.holder or holder_of(entry and entry.generation)
  local chain = chain_key(tenant_key_of(args.tenant), holder .. '.')
  local state, count = read_chain(chain), tonumber(redis.call('HGET', COUNTS, chain) or 0)
  local share = share_of(state.party or party_now(args.tenant, holder, chain) or chain)
  local beyond = math.max(state.beyond, count - share)
  -- An upgrade hides nothing, until the tenant has filled its share anew.
  if beyond <= state.earlier then beyond = 0 end
  local retain_ms = tonumber(redis.call('HGET', ROOM, 'retain_ms') or 2 ^ 52)
  return {holder, count, share, beyond, math.max(0, math.floor(now / 1000 - retain_ms))}
end

return steps[args.step]()
