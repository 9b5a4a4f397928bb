-- Moves the records that are `age_us` old to the queue for signing, in the order of their times,
-- and gives each its number in its tenant's chain. Returns how many it moved.

local due = redis.call('ZRANGEBYSCORE', WAITING, '-inf', integer(now - args.age_us), 'WITHSCORES', 'LIMIT', 0, args.batch)
if #due > 0 then redis.call('ZREMRANGEBYRANK', WAITING, 0, #due / 2 - 1) end
for i = 1, #due, 2 do
  local chain, parts = due[i]:match('^%x+ (%S*) (.*)$')
  local count = chain ~= '' and redis.call('HINCRBY', COUNTS, chain, 1) or 0
  redis.call('RPUSH', PREFIX .. 'log:unsealed', string.format('[%.0f,%.0f,', due[i + 1], count) .. parts .. ']')
end
return #due / 2
