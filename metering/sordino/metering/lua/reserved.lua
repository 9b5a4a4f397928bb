-- Bills this minute of each reservation, unless another call has.

local minute = math.floor(now / 60000000)
for _, each in ipairs(args.reservations) do
  if is_first_run(table.concat({'reserved', integer(minute), each.tenant, each.pool}, ' ')) then
    add_usage(each.tenant, each.whose, math.floor(minute / 60), {[MICROSHARE_MINUTES] = each.microshares})
  end
end
return 1
