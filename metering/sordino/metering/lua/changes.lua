-- What changed in the directory after a revision, oldest first. With none, where it stands now.
-- Returns: the revision reached, whether that is the latest, all grants, entries, departures.
--include indexing

local is_whole = fold()
local reached, rows, departures = indexed('revision'), {}, {}
if args.after then
  local flat = changed_after(args.after, integer(reached))
  for i = 1, #flat, 2 do table.insert(rows, row(flat[i], flat[i + 1])) end
  if #rows == BATCH then is_whole, reached = false, rows[BATCH][2] end
  departures = redis.call('ZRANGEBYSCORE', DEPARTURES, '(' .. integer(args.after), integer(reached))
end
return {reached, is_whole and 1 or 0, indexed('granted'), rows, departures}
