-- Puts a client's records right, from a gateway's slip or from the database: the twin of memory/mend.rs. stamp.rs
-- describes both.
local decode, min, max = struct.unpack, math.min, math.max
local PENDING_MARK_LASTS, ABANDONED_AFTER, COPY_LASTS, NEVER = 3600000, 8000, 60000, 2 ^ 48 - 1
local Mend = {}

local function adjust(state, update, amount)
  local counter, tier = update.counter, update.tier
  local taken = amount < 0 and min(-amount, state.used(counter, tier)) or 0
  if amount > 0 then
    state.add(counter, tier, amount)
  elseif taken > 0 then
    state.take_back(counter, tier, taken)
  end
end

local function adjust_credits(credits, amount, expires, now)
  if amount > 0 then
    credits:charge(amount)
  elseif amount < 0 then
    credits:add(-amount, expires, now)
  end
end

-- Makes the mark what the gateway has heard. Calls whose replies were lost have been charged beyond that. As far as
-- their requests were served all the same, those charges stand, and pay for as many of the `due` late units.
local function correct(state, update, heard, due, now)
  local mark, counts_overage = update.mark, update.tier.counts_overage and update.tier.is_lasting
  local counted, credits, overage = mark.counted - heard.counted, mark.credits - heard.credits,
    mark.overage - heard.overage
  if counted >= 0 and credits >= 0 and overage >= 0 then
    local by_limit = min(max(counted - (counts_overage and overage or 0), 0), due)
    local by_credits = min(credits, due - by_limit)
    local by_overage = min(overage, due - by_limit - by_credits)
    local kept = by_limit + (counts_overage and by_overage or 0)
    counted, credits = counted - kept, credits - by_credits
    mark.late_counted, mark.late_units = mark.late_counted + kept, mark.late_units + by_limit + by_credits + by_overage
    mark.late_credits, mark.late_overage = mark.late_credits + by_credits, mark.late_overage + by_overage
  end
  adjust(state, update, heard.still_counts and -counted or 0)
  adjust_credits(update.credits, -credits, max(mark.expires, heard.expires), now)
  mark.counted, mark.credits, mark.overage = heard.counted, heard.credits, heard.overage
end

-- For a mark from before a reset or a window's end, which must not count again when it is kept fresh.
local function forget_count_if(is_outdated, mark)
  if is_outdated then
    mark.counted, mark.late_counted = 0, 0
  end
end

-- Returns the parts of the slip's late units that credits and overage have paid.
function Mend.post(state, update, now, pay)
  local mark, heard = update.mark, {}
  if not mark then
    return 0, 0
  end
  local corrects, still_counts, closes, late, stale, stale_beyond
  corrects, still_counts, closes, late, stale, stale_beyond, heard.counted, heard.credits, heard.overage,
    heard.expires = decode('<BBBddddddd', update.detail)
  local is_outdated = still_counts == 0 and update.credits.version
  if mark.is_closed then
    if closes == 0 then
      forget_count_if(is_outdated, mark)
      mark.time = now
      update.credits:change_mark(update.field, mark, update.life)
    end
    return mark.late_credits, mark.late_overage
  end
  heard.still_counts = still_counts == 1
  if corrects == 1 then
    correct(state, update, heard, max(late - mark.late_units, 0), now)
  end

  local due = max(late - mark.late_units, 0)
  stale = min(max(stale - mark.late_units, 0), due)
  local _, stale_credits, stale_overage = pay(update, update.tier.capacity, min(stale, stale_beyond))
  local added, credits, overage = pay(update, state.used(update.counter, update.tier), due - stale)
  adjust(state, update, added)
  mark.late_counted, mark.late_units = mark.late_counted + added, mark.late_units + due
  mark.late_credits = mark.late_credits + stale_credits + credits
  mark.late_overage = mark.late_overage + stale_overage + overage
  forget_count_if(is_outdated, mark)
  mark.time, mark.is_closed = now, closes == 1
  update.credits:change_mark(update.field, mark, update.life)
  return mark.late_credits, mark.late_overage
end

-- What the marks that the database has yet to hear of add to the update's counter, and take of the credits.
local function pending(update, posted, since, is_current, now)
  local credits, counted, spent = update.credits, 0, 0
  local marks = credits:all_marks()
  -- A gateway that never learnt that its slip was posted may yet tell of it. A closed mark keeps that from counting.
  for tab, slip in pairs(is_current and posted or {}) do
    local field = tab .. string.char(slip % 2)
    if not marks[field] or marks[field].slip < slip then
      marks[field] = marks[field] or false
      credits:mark(field, slip, now).is_new = false
    end
  end
  for field, mark in pairs(marks) do
    if mark and mark.time + PENDING_MARK_LASTS <= now then
      credits:change_mark(field, false)
    elseif mark and mark.slip <= (posted[field:sub(1, 8)] or 0) then
      if is_current and not (mark.is_closed and mark.counted == 0 and mark.credits == 0 and mark.late_units == 0) then
        credits:clear_mark(field, mark, update.life)
      end
    elseif mark then
      local is_own, counts = field:sub(7, 8) == update.field:sub(7, 8), mark.time >= since
      if is_own and is_current and not counts and (mark.counted ~= 0 or mark.late_counted ~= 0) then
        forget_count_if(true, mark)
        credits:change_mark(field, mark, update.life)
      end
      if mark.time + ABANDONED_AFTER > now then
        spent = spent + mark.credits + mark.late_credits
        counted = counted + (is_own and counts and mark.counted + mark.late_counted or 0)
      end
    end
  end
  return counted, spent
end

-- Returns false, and does nothing, if it finds records from before there was a database.
function Mend.align(state, update, now)
  local detail, credits, posted = update.detail, update.credits, {}
  local earlier_credits, earlier_counter, version, debt, least, most, since, grants, record, at =
    decode('<I4I4dddddI4c0I4c0', detail)
  if state.exists(earlier_credits) or state.exists(earlier_counter) then
    return false
  end
  while at <= #detail do
    local tab, slip
    tab, slip, at = decode('<c8d', detail, at)
    posted[tab] = slip
  end

  local is_current = version >= (credits.version or 0)
  local counted, spent = pending(update, posted, since, is_current, now)
  if is_current then
    credits.life = (credits.debt or not credits.version) and max(credits.life or 0, COPY_LASTS) or credits.life
    credits:replace(grants, debt >= 0 and debt or nil, version, now)
    adjust_credits(credits, spent, NEVER, now)
  end
  local is_wrong = is_current and (update.used < least + counted or update.used > most + counted)
  if record ~= '' and (is_wrong or state.is_missing(update.counter)) then
    state.replace(update.counter, update.tier, record, COPY_LASTS)
    adjust(state, update, counted)
  end
  return true
end

return Mend
