-- The twin of `Purse` in look.py, for the looks that must be atomic. It is in every script.
--
-- A look comes from Python, which has checked its prices: {prices = {outcome = micro-bits}, dearest}.
-- A purse here is {left = micro-bits}.

local function covers(purse, microbits) return microbits <= purse.left end

-- Checks the cover, only then reads the secret, and charges. Returns the outcome and its price.
local function take(purse, look, observe)
  if not covers(purse, look.dearest) then error('a look was about to be taken with no cover') end
  local outcome = observe()
  purse.left = purse.left - look.prices[outcome]
  return outcome, look.prices[outcome]
end

-- A group's answer tells of its other members, so the member who hears it pays. The group does not,
-- since it may have nothing left. `observe` gives what the group lacks, or 'room'.
local function look_at_group(tenant_key, tenant, look, observe)
  local outcome, price = take({left = balance(tenant, 'microbits')}, look, observe)
  tenant['microbits:spent'] = tenant['microbits:spent'] + price
  write_hash(tenant_key, tenant)
  note_cause(tenant_key, 'group', price)
  return outcome, price
end
