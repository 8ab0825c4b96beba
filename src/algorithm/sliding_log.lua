-- The twin of sliding_log.rs. The log is a Redis list, of which a call reads only the entries that it needs.
local FORMAT = '>I6I6I6'
local WRAP = 2 ^ 48
local SlidingLog = {}

-- An entry is its expiry, and the running total before and after it.
local function entry(log, index)
  local found = log.entries[index]
  if found == nil then
    local stored = call('LINDEX', log.key, index)
    found = stored and { struct.unpack(FORMAT, stored) }
    log.entries[index] = found
  end
  return found
end

-- The first index from `low` on whose field `part`, less `base`, reaches `least`. It is usually near, so the
-- search gallops before it bisects.
local function search(log, low, part, base, least)
  local function reached(index)
    local found = entry(log, index)
    return not found or (found[part] - base) % WRAP >= least
  end
  local high, stride = low, 1
  while not reached(high) do
    low, high, stride = high + 1, high + stride, stride * 2
  end
  while low < high do
    local middle = math.floor((low + high) / 2)
    if reached(middle) then
      high = middle
    else
      low = middle + 1
    end
  end
  return low
end

function SlidingLog.open(key, _, limit)
  local expires = limit.slots > 0 and ring_expiry(limit.window, limit.slots) or now + limit.window
  local log = { key = key, entries = {}, expires = expires, kept = 0, added = 0, limit = false }
  local newest = entry(log, -1)
  if newest and newest[1] > now then
    log.first = search(log, 0, 1, 0, now + 1)
    log.base = entry(log, log.first)[2]
    local used = (newest[3] - log.base) % WRAP
    if newest[1] > now + 2 * limit.window then
      log.added, log.limit = used, limit
    else
      log.kept, log.expires = used, math.max(expires, newest[1])
    end
  end
  return log
end

function SlidingLog.used(log)
  return log.kept + log.added
end

function SlidingLog.wait(log, _, target)
  local excess = log.kept + log.added - target
  if excess <= 0 then
    return 0
  elseif excess > log.kept then
    return log.expires - now
  end
  return entry(log, excess == log.kept and -1 or search(log, log.first, 3, log.base, excess))[1] - now
end

function SlidingLog.add(log, _, cost)
  log.added = log.added + cost
end

function SlidingLog.save(log, seconds)
  local key, newest = log.key, entry(log, -1)
  if log.kept > 0 and newest[1] == log.expires then
    call('LSET', key, '-1', struct.pack(FORMAT, log.expires, newest[2], (newest[3] + log.added) % WRAP))
  else
    local total = newest and newest[3] or 0
    call('RPUSH', key, struct.pack(FORMAT, log.expires, total, (total + log.added) % WRAP))
  end
  -- Trimming comes second: a full Redis refuses a script only if its first write needs memory.
  if newest and (log.kept == 0 or log.first > 0) then
    call('LTRIM', key, log.kept > 0 and log.first or '-1', '-1')
  end
  call('EXPIRE', key, seconds)
end

return SlidingLog
