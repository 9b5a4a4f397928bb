-- Directory entries that changed after a revision, oldest first: name, revision, value.

local after = string.format('(%.0f', args.after)
local flat = redis.call(
  'ZRANGEBYSCORE', PREFIX .. 'directory:revisions', after, '+inf', 'WITHSCORES', 'LIMIT', 0, args.batch)
local changes = {}
for i = 1, #flat, 2 do
  table.insert(changes, {flat[i], tonumber(flat[i + 1]), redis.call('HGET', PREFIX .. 'directory', flat[i])})
end
return changes
