-- The directory's entries with these names.
--include indexing

local rows = {}
for i, name in ipairs(args.names) do rows[i] = row(name, redis.call('ZSCORE', REVISIONS, name) or nil) end
return rows
