-- A tenant's load, in streams, by which its requests are routed. No tenant is told it.

local LOAD_WINDOW_US = 60000000

-- The peak of this window and the last, so that a tenant's replicas do not change with each request.
local function recent_load(account, load)
  local age_us = as_of - (account.load_since or 0)
  if age_us >= LOAD_WINDOW_US then
    account.load_before = age_us < 2 * LOAD_WINDOW_US and account.load or 0
    account.load, account.load_since = 0, as_of
  end
  account.load = math.max(account.load, load)
  return math.max(account.load, account.load_before)
end

-- Counts a request that is about to be admitted. One that waits for the prompt clock counts more.
local function note_load(tenant, prompt, delay_us)
  local streams = tenant.slots_used + 1
  local busy_lanes = delay_us > 0 and math.min(math.ceil(prompt.lanes), streams) or 0
  return recent_load(tenant, streams + busy_lanes * (prompt and prompt.lane_streams or 0))
end
