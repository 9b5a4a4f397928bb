-- Directory entries that changed after a revision, oldest first: name, revision, value, adapters.

local after = string.format('(%.0f', args.after)
local flat = redis.call(
  'ZRANGEBYSCORE', PREFIX .. 'directory:revisions', after, '+inf', 'WITHSCORES', 'LIMIT', 0, args.batch)
local changes = {}
for i = 1, #flat, 2 do
  local value = redis.call('HGET', PREFIX .. 'directory', flat[i])
  local adapters = redis.call('HGET', PREFIX .. 'directory:adapters', flat[i]) or ''
  table.insert(changes, {flat[i], tonumber(flat[i + 1]), value, adapters})
end
return changes
