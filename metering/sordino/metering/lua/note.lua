-- Queues records that come with no charge.

if is_first_run(args.id) then
  for _, each in ipairs(args.records) do record(each.tenant, each.record) end
end
return 1
