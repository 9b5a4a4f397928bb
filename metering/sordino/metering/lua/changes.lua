-- What changed in the directory after a revision, oldest first. With none, where it stands now.
-- Returns: the revision reached, whether that is the latest, all grants, entries, departures,
-- whether Redis has lost the `newest` entry that the reader holds, and then each service key's and
-- cache group's name and generation. Returns nothing until index.lua has migrated the directory.
--include indexing

if not is_indexed() then return {} end
local is_whole, reached, rows, departures = true, indexed('revision'), {}, {}
if args.after then
  local flat = changed_after(args.after, integer(reached))
  for i = 1, #flat, 2 do table.insert(rows, row(flat[i], flat[i + 1])) end
  if #rows == BATCH then is_whole, reached = false, rows[BATCH][2] end
  departures = redis.call('ZRANGEBYSCORE', DEPARTURES, '(' .. integer(args.after), integer(reached))
end
local has_lost = args.newest and tonumber(redis.call('ZSCORE', REVISIONS, args.newest[2]) or 0) < args.newest[1]
local reply = {reached, is_whole and 1 or 0, indexed('granted'), rows, departures, has_lost and 1 or 0}
for _, each in ipairs(redis.call('HGETALL', ENTRIES .. ':generations')) do table.insert(reply, each) end
return reply
