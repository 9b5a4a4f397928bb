-- Queues records that come with no charge, and counts refusals.

if is_first_run(args.id) then
  for _, each in ipairs(args.records) do record(each.tenant, each.generation, each.record, each.at_us or now, each.request_id) end
  for _, each in ipairs(args.refusals) do
    local hour = math.floor(each.slot * REFUSAL_SLOT_US / HOUR_US)
    local field = add_usage(each.tenant, each.whose, hour, {[REFUSALS] = each.count})
    redis.call('HINCRBY', recent_refusals_key(each.tenant, each.slot), field, integer(each.count))
    redis.call('EXPIRE', recent_refusals_key(each.tenant, each.slot), 60)
  end
end
return 1
