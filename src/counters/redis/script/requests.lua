-- Takes a batch's requests one by one. Fills `batch.changed` and `batch.lives`, and returns the end of the reply and a
-- function that writes the keys that are not counters.
local decode, encode, Update, new_state = struct.unpack, struct.pack, require('update'), require('state')
local LOG, CHECK, SETTLE, REFUND, POST = 4, 2, 4, 7, 8
local EFFECTS = '\0'

local function read_tier(batch, at)
  local kind, capacity, _, first, second, third, kind_length, is_lasting, debt_cap, ban, shadow, counts_overage,
    has_holds = decode('<ddddddBBddBBB', batch.input, at)
  return { kind = kind, charge = kind > 0 and batch.algorithm(kind), is_log = kind == LOG, first = first,
    second = second, third = third, capacity = capacity, debt_cap = debt_cap, ban = ban,
    kind_length = kind_length, is_lasting = is_lasting == 1, shadow = shadow == 1,
    counts_overage = counts_overage == 1, has_holds = has_holds == 1 }
end

-- Fills `update` from the input at `at`, and returns where the next one starts.
local function read_update(batch, tiers, operation, update, at)
  local input = batch.input
  local tier_at, counter, holds, ban, credits, claim, cost, held, uncut, hold, lifetime, mode, overage, next_at =
    decode('<I4I4I4I4I4I4ddddI4BB', input, at)
  tiers[tier_at] = tiers[tier_at] or read_tier(batch, tier_at)
  update.tier, update.counter = tiers[tier_at], counter
  update.holds_key, update.ban_key = holds > 0 and batch.counters + holds or 0, ban > 0 and batch.counters + ban or 0
  update.cost, update.held, update.need = cost, held, operation == SETTLE and cost or cost + held
  update.hold, update.lifetime, update.mode, update.overage = hold, lifetime, mode, overage == 1
  update.uncut, update.field, update.mark, update.claim_key = uncut, false, false, claim > 0 and batch.counters + claim
  update.is_copy = false
  if credits > 0 then
    local is_copy, needs_copy
    update.field, update.slip, update.life, is_copy, needs_copy, next_at = decode('<c9ddBB', input, next_at)
    update.credits_key, update.is_copy, update.needs_copy = batch.counters + credits, is_copy == 1, needs_copy == 1
  end
  if claim > 0 then
    update.token, update.claim_life, next_at = decode('<dd', input, next_at)
  elseif operation == REFUND then
    update.returned, update.returned_expire, next_at = decode('<dd', input, next_at)
  elseif operation >= POST then
    update.detail, next_at = decode('<I4c0', input, next_at)
  end
  return next_at
end

local function list_unreadable(state)
  local names = {}
  for key in pairs(state.unreadable) do
    names[#names + 1] = encode('<d', #key) .. key
  end
  return encode('<d', #names) .. table.concat(names)
end

return function(batch)
  local state, now, input, at = new_state(batch), batch.now, batch.input, batch.requests_at
  local tiers, effects = {}, {}
  -- Tables are dear, so all requests share these. The last two go by the key that an update counts on.
  local updates, taken, taken_by = {}, {}, {}

  local function log_wait(counter, excess)
    local is_log, wait = pcall(batch.log.wait, batch.keys[counter], now, excess)
    return is_log and wait or 0
  end

  while at <= #input do
    local request, passes, is_known, meets_lease = at, true, true, false
    local operation, count
    operation, count, at = decode('<BI4', input, at)
    for number = 1, count do
      local update = updates[number] or {}
      updates[number], at = update, read_update(batch, tiers, operation, update, at)
      is_known = is_known and Update.is_known(state, operation, update, now)
    end
    for number = 1, is_known and count or 0 do
      local update = updates[number]
      local key = update.counter > 0 and update.counter or update.holds_key
      update.is_repeat = taken_by[key] == request
      update.ahead = update.is_repeat and taken[key] or 0
      local lets_pass, takes, is_leased = Update.check(state, operation, update, now)
      passes, taken[key], taken_by[key] = passes and lets_pass, update.ahead + takes, request
      meets_lease = meets_lease or is_leased
    end
    -- A request that only leases stand in the way of is charged nothing, so that it can be asked again.
    operation = passes and meets_lease and CHECK or operation
    for number = 1, count do
      effects[#effects + 1] = is_known and Update.apply(state, operation, updates[number], now, passes, log_wait)
        or Update.unknown()
    end
  end
  state.flag_holds()
  state.append_leases()
  return EFFECTS .. list_unreadable(state) .. table.concat(effects), state.write_other_keys
end
