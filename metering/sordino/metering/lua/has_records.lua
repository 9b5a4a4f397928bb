-- Whether any tenant has ever had this name, even one that only a config knew.

return redis.call('HEXISTS', COUNTS, args.tenant)
