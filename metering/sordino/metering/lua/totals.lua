-- The directory's sums at one instant, or nothing until index.lua has migrated it.
-- Returns: their revision, shapes, the shapes of the tenants in `without`, retiring budgets, bits added.
--include indexing

if not is_indexed() then return {} end
local left_out = {}
for _, name in ipairs(args.without) do
  local shape = counted(name).shape
  if shape then table.insert(left_out, shape) end
end
return {
  indexed('revision'), redis.call('HGETALL', SHAPES), left_out,
  redis.call('HGETALL', RETIRING), redis.call('HGETALL', ADDED)}
