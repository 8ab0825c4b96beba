-- What an operation does with one update: the twin of memory/update.rs. All updates of a request are opened and
-- checked before the first is applied.
local DECIDE, PEEK, SETTLE, RESTORE, RENEW, REFUND, POST, ALIGN, LEASE = 1, 3, 4, 5, 6, 7, 8, 9, 10
local EXACT, FORCED, LOOK = 1, 2, 3
local PASSES, SPENT, HELD, BANNED, TOO_LARGE, UNREADABLE, UNKNOWN, LEASED = 0, 1, 2, 3, 4, 5, 6, 7
local EFFECT, MOST_USAGE = '<BBdddddddddd', 2 ^ 44
local encode, min, max = struct.pack, math.min, math.max
local Update, Mend = {}, nil

-- False if the store lacks its copy of the books, or if the update comes after its slip was closed.
function Update.is_known(state, operation, update, now)
  local credits = update.field and state.credits(update)
  if not credits then
    return true
  elseif update.needs_copy and (not credits.version or update.tier.is_lasting and state.is_missing(update.counter)) then
    return false
  end
  update.mark = update.slip > 0 and credits:mark(update.field, update.slip, now)
  return update.slip == 0 or operation >= POST or update.mark and not update.mark.is_closed
end

function Update.unknown()
  return encode(EFFECT, UNKNOWN, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0)
end

-- What requests in flight and leases take of the counter.
local function occupied(update)
  local holds, leases = update.holds, update.leases
  return (holds and holds.total or 0) + (leases and leases.live + leases.overdue or 0)
end

-- Reads the keys that the update needs, and returns whether it could. `update.ahead` is what earlier updates of the
-- request want of the same counter.
local function open(state, operation, update)
  local tier = update.tier
  update.leases = update.counter > 0 and state.leases(update.counter, tier, operation == LEASE)
  local used = update.counter == 0 and 0 or state.used(update.counter, tier)
  local holds = state.holds(update)
  local ban = update.ban_key > 0 and state.ban(update.ban_key, tier)
  if used == nil or holds == nil or ban == nil then
    return false
  end
  update.used, update.holds, update.ban = used, holds, ban
  local wanted = used + occupied(update) + update.ahead + update.need
  local fits = tier.capacity > 0 and wanted <= tier.capacity
  local reads_credits = update.field or operation == PEEK
    or operation <= SETTLE and (tier.is_lasting or not fits or update.uncut > 0)
    or operation == REFUND and (tier.is_lasting or update.returned > 0)
  local credits = update.counter > 0 and reads_credits and state.credits(update)
  update.credits, update.fits = credits, fits and update.uncut == 0
  return credits ~= nil
end

-- Why an update that does not fit beside the holds and leases is refused, if it is. Credits and overage pay only once
-- the leases are back, since those may have room left. A shadow waits for nothing.
local function refusal(update)
  local capacity, credits, leases = update.tier.capacity, update.credits and update.credits.total or 0, update.leases
  local free = capacity - update.used - (leases and leases.overdue or 0)
  local wanted = update.ahead + update.need + min(update.uncut, credits)
  local room = credits > 0 and max(free, 0) + credits or free
  local otherwise = leases and leases.live > 0 and (update.tier.shadow and HELD or LEASED) or PASSES
  if update.overage then
    return otherwise
  elseif update.mode == EXACT and capacity > 0 and update.need > capacity + credits then
    return TOO_LARGE
  elseif wanted > room or capacity + credits == 0 then
    return SPENT
  end
  return wanted + (update.holds and update.holds.total or 0) > room and HELD or otherwise
end

-- Sets `update.refusal` and may start a ban. Returns whether the update lets its request pass, how much of the
-- counter it will take, and whether that is only once the leases are back.
function Update.check(state, operation, update, now)
  update.refusal, update.starts_ban, update.banned_for = PASSES, false, 0
  if not open(state, operation, update) then
    update.refusal = UNREADABLE
    return update.tier.shadow, 0
  end
  if operation < PEEK and not update.fits then
    update.refusal = refusal(update)
  end
  local ban = update.ban
  if ban and ban.ends <= now and update.refusal == SPENT and update.mode ~= LOOK then
    ban.ends, ban.changed, update.starts_ban = now + update.tier.ban, true, true
  end
  if ban and ban.ends > now then
    update.refusal, update.banned_for = BANNED, ban.ends - now
  end
  local has_room = update.refusal == PASSES or update.refusal == LEASED
  local takes = update.mode == FORCED or update.mode ~= LOOK and has_room
  return has_room or update.tier.shadow, takes and update.need or 0, update.refusal == LEASED
end

-- Pays a cost from the limit, then from credits, and then as overage or debt. Returns what the counter gains, the
-- parts that credits and overage pay, and when those credits expire.
local function pay(update, used, cost)
  local tier, credits = update.tier, update.credits
  local from_limit = min(cost, max(tier.capacity - used, 0))
  local from_credits, expire = 0, 0
  if credits and cost > from_limit then
    from_credits, expire = (update.overage and credits.spend or credits.charge)(credits, cost - from_limit)
  end
  local rest = cost - from_limit - from_credits
  local most = not update.overage and tier.debt_cap or tier.counts_overage and MOST_USAGE or tier.capacity
  return min(from_limit + rest, max(most - used, 0)), from_credits, update.overage and rest or 0, expire
end

local function note(update, counted, credits, overage, expire, now)
  counted = update.tier.is_lasting and counted or 0
  update.credits:note(update.field, update.mark, update.life, counted, credits, overage, expire, now)
end

local function effect(update, added, from_credits, expire, overage, wait)
  local credits = update.credits
  return encode(EFFECT, update.refusal, update.starts_ban and 1 or 0, added, from_credits, expire, overage,
    credits and credits.total or 0, credits and credits.debt and credits.debt + 1 or 0, occupied(update),
    update.ahead, update.banned_for, wait)
end

-- The gateway can't follow what these do to the counter, so it is told the record.
local function mend(state, operation, update, now)
  Mend = Mend or require('mend')
  local from_credits, overage = 0, 0
  if operation == POST then
    from_credits, overage = Mend.post(state, update, now, pay)
  elseif operation == ALIGN and not Mend.align(state, update, now) then
    return Update.unknown()
  end
  return effect(update, 0, from_credits, 0, overage, 0) .. state.record(update.counter)
end

local function lease(state, update, now)
  local taken = update.used + (update.holds and update.holds.total or 0)
  local added, amount, lasts =
    update.leases:change(update, state.record(update.counter), taken, update.refusal == BANNED, now)
  if added > 0 then
    state.add(update.counter, update.tier, added)
  end
  return effect(update, added, 0, 0, 0, 0) .. encode('<dd', amount, lasts)
end

-- Charges and holds what the operation calls for, and returns the effect as the reply has it.
function Update.apply(state, operation, update, now, request_passes, log_wait)
  if update.refusal == UNREADABLE then
    return encode(EFFECT, UNREADABLE, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0)
  elseif operation == LEASE then
    return lease(state, update, now)
  elseif operation >= POST then
    return mend(state, operation, update, now)
  elseif update.refusal == LEASED and request_passes then
    update.leases:recall()
  elseif update.refusal == LEASED then
    update.refusal = PASSES
  end
  local tier, counter, holds = update.tier, update.counter, update.holds
  local is_granted = operation == DECIDE
    and (update.mode == FORCED or update.mode ~= LOOK and request_passes and update.refusal == PASSES)

  if update.held > 0 and (is_granted or operation == RENEW) then
    holds:take(update.hold, update.held, now + update.lifetime, is_granted)
  elseif update.held > 0 and operation == SETTLE then
    holds:release(update.hold, update.held)
  end

  local claim = update.claim_key and state.claim(update.claim_key)
  if claim then
    local is_own = claim.token == update.token
    update.refusal = is_own and PASSES or SPENT
    return effect(update, 0, is_own and claim.credits or 0, 0, is_own and claim.overage or 0, 0)
  end

  local added, from_credits, overage, expire, wait = 0, 0, 0, 0, 0
  local credits = update.credits
  if counter > 0 then
    local used = update.is_repeat and state.used(counter, tier) or update.used
    if is_granted or operation == SETTLE then
      local uncut = credits and credits.debt and update.cost > 0 and update.uncut or 0
      added, from_credits, overage, expire = pay(update, used, update.cost + uncut)
    elseif operation == RESTORE then
      added = min(update.cost, max(tier.capacity - used, 0))
    elseif operation == REFUND then
      added = min(update.cost, used)
      if update.returned > 0 then
        credits:add(update.returned, update.returned_expire, now)
      end
    end
    if added > 0 and operation == REFUND then
      wait = state.take_back(counter, tier, added)
    elseif added > 0 then
      state.add(counter, tier, added)
    end
    if update.mark and operation == REFUND then
      note(update, -added, -update.returned, 0, update.returned_expire, now)
    elseif update.mark then
      note(update, added, from_credits, overage, expire, now)
    end
    if tier.is_log and operation < PEEK and update.refusal ~= PASSES then
      local lacking = max(update.ahead + update.need - (credits and credits.total or 0), 0)
      local excess = used + added - max(tier.capacity - lacking, 0)
      wait = excess > 0 and log_wait(counter, excess) or 0
    end
  end
  if update.claim_key then
    update.refusal = PASSES
    state.make_claim(update.claim_key, { token = update.token, credits = from_credits, overage = overage,
      life = update.claim_life })
  end
  return effect(update, added, from_credits, expire, overage, wait)
end

return Update
