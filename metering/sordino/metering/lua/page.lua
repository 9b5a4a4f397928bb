-- The next names in one of the directory's sorted indexes.

return redis.call('ZRANGEBYLEX', PREFIX .. 'directory:' .. args.index, args.from, args.to, 'LIMIT', 0, args.most)
