-- Takes the directory's indexes one batch further. Returns how many entries they lack, and of how many.
--include indexing

fold()
return {redis.call('ZCOUNT', REVISIONS, '(' .. integer(indexed('revision')), '+inf'), redis.call('ZCARD', REVISIONS)}
