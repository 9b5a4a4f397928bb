-- Charges what was used and returns the rest.

local hold = open_hold(args.id)
if not hold then
  -- An Admit that its caller gave up on may still be on its way.
  bury(args.id)
  return false
end
close(args.id, hold, args.used, args.outcome, args.causes, args.billed, as_of)

local history = args.history
if history then
  local key = history_key(hold.tenant, hold.pool)
  -- Later blocks expire, and are trimmed, a little sooner: a block is no use without its parent.
  for i, digest in ipairs(history.block_digests) do
    redis.call('ZADD', key, as_of + history.lifetime_us - i, digest)
  end
  redis.call('ZREMRANGEBYSCORE', key, '-inf', as_of)
  redis.call('ZREMRANGEBYRANK', key, 0, integer(-history.max_blocks - 1))
  redis.call('PEXPIRE', key, integer(math.ceil(history.lifetime_us / 1000)))
end

if args.tally then
  for name, count in pairs(args.tally.counts) do
    redis.call('HINCRBY', args.tally.key, name, integer(count))
  end
end
local tenant = load_account(hold.tenant)
if args.was_early ~= nil then
  local LOOKS, PPM = of_pool('early_looks', hold.pool), of_pool('miss_ppm', hold.pool)
  local looks, ppm = math.min((tenant[LOOKS] or 1) + 1, EARLY_LOOKS), tenant[PPM] or FIRST_MISS_PPM
  ppm = ppm + math.floor(((args.was_early and 0 or 1e6) - ppm) / looks)
  local field = of_tier(of_pool('cold_clock', hold.pool), hold.tier)
  local cold_clock = math.max(0, (tenant[field] or 0) - (args.was_early and hold.hoped_us or 0))
  write_hash(hold.tenant, {[LOOKS] = looks, [PPM] = ppm, [field] = cold_clock})
end
return math.max(0, tenant['microbits:limit'] - tenant['microbits:spent'])
