-- Sells bits from a pool's bucket of `stall_bits`, or from a reserved party's, which is as large.
-- They are charged at once. An ingress gives the size, and a replica finds the one that was given.

local pool = load_account(args.pool_key)
if args.size and adopt_limits(pool, args.size) then write_hash(args.pool_key, pool) end

local bucket = load_account(args.key)
local size = pool['microbits:limit']
adopt_limits(bucket, {limits = {queries = 0, tokens = 0, microbits = size}, per_us = HOUR_US})

if args.microbits < 0 then  -- bits that a purse never spent
  if is_first_run(args.id) then
    bucket['microbits:spent'] = math.max(0, bucket['microbits:spent'] + args.microbits)
    write_hash(args.key, bucket)
    note_cause(args.key, args.kind, args.microbits)
  end
  return 0
end

local sold = math.min(args.microbits, math.floor(balance(bucket, 'microbits') - args.kept_part * size))
if sold <= 0 then return 0 end
bucket['microbits:spent'] = bucket['microbits:spent'] + sold
write_hash(args.key, bucket)
note_cause(args.key, args.kind, sold)
return sold
