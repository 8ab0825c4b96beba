-- What requests in flight hold of one counter: a sorted set of holds, scored by the end of their lease. One more
-- member has minus their sum as its score, so that one range query gives the sum and the lapsed holds.
local FORMAT, TOTAL, LEASE = '>I6I6', 'total', 30000
local Holds = {}

function Holds.open(key)
  local holds = { key = key, total = 0, changes = {} }
  local found = call('ZRANGEBYSCORE', key, '-inf', now, 'WITHSCORES')
  for index = 1, #found, 2 do
    local member = found[index]
    if member == TOTAL then
      holds.total = holds.total - found[index + 1]
    else
      local _, amount = decode(FORMAT, member)
      holds.total, holds.changes[member] = holds.total - amount, false
    end
  end
  return holds
end

-- Takes or renews a hold, or gives it back. Doing either twice does no harm. `fresh` spares the look-up.
function Holds.set(holds, id, amount, wanted, fresh)
  local member = encode(FORMAT, id, amount)
  local present = holds.changes[member]
  if present == nil then
    present = not fresh and call('ZSCORE', holds.key, member) ~= false
  end
  if present or wanted then
    holds.total = holds.total + (wanted and amount or 0) - (present and amount or 0)
    holds.changes[member] = wanted
  end
end

function Holds.save(holds)
  local key = holds.key
  if not next(holds.changes) then
    return
  elseif holds.total == 0 then
    return call('DEL', key)
  end
  call('ZADD', key, -holds.total, TOTAL)
  for member, wanted in pairs(holds.changes) do
    if wanted then
      call('ZADD', key, now + LEASE, member)
    else
      call('ZREM', key, member)
    end
  end
  call('EXPIRE', key, expiry(LEASE))
end

return Holds
