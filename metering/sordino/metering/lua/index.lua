-- The migration of entries that were stored without indexes. Each call indexes one batch.
-- Returns how many entries are left, and how many there are in all.
--include indexing
--include folding

if fold() then void_earlier_checks() end
return {redis.call('ZCOUNT', REVISIONS, '(' .. integer(indexed('revision')), '+inf'), redis.call('ZCARD', REVISIONS)}
