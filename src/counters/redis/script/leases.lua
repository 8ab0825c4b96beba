-- What gateways have leased of one counter: the twin of memory/leases.rs. They follow the counter's record, so that the
-- one read finds them. Each has an ID, how much of it has been settled, how much is still set aside, when its gateway
-- is overdue, when it lapses, and whether a request waits for it.
local decode, encode, min, max, floor = struct.unpack, struct.pack, math.min, math.max, math.floor
local FLAG, LEASE, LEASE_SIZE = 'L', '>I6I6I6I6I6B', 31
local LASTS, ABANDONED_AFTER, MOST_LEASES = 3000, 8000, 256
local BUCKET, SLIDING_COUNTER = 1, 3
local Leases = {}
Leases.__index = Leases

-- `live` is what is set aside for gateways that will give it back, and `overdue` is the rest, which counts as used.
function Leases:add_up(now)
  self.live, self.overdue, self.is_recalled = 0, 0, false
  for _, lease in ipairs(self) do
    lease.is_live = lease.due > now and lease.due <= now + 2 * LASTS
    local sum = lease.is_live and 'live' or 'overdue'
    self[sum], self.is_recalled = self[sum] + lease.amount, self.is_recalled or lease.is_live and lease.is_recalled
  end
end

-- Hands `lapse` the amount and the last moment of each lease that has ended.
function Leases.open(stored, tier, now, lapse)
  local leases, ended = setmetatable({ tier = tier }, Leases), {}
  for at = #FLAG + 1, #stored, LEASE_SIZE do
    local id, settled, amount, due, ends, recalled = decode(LEASE, stored, at)
    if ends > now then
      leases[#leases + 1] = { id = id, settled = settled, amount = amount, due = due, ends = ends,
        is_recalled = recalled == 1 }
    else
      leases.changed, ended[#ended + 1] = true, { amount = amount, ends = ends }
    end
  end
  -- An algorithm would take an earlier moment after a later one for a clock that has stepped back.
  table.sort(ended, function(a, b) return a.ends < b.ends end)
  for _, lease in ipairs(ended) do
    lapse(lease.amount, lease.ends - 1)
  end
  leases:add_up(now)
  return leases
end

-- None is renewed or taken until these are back.
function Leases:recall()
  for _, lease in ipairs(self) do
    self.changed, lease.is_recalled = self.changed or not lease.is_recalled, true
  end
  self.is_recalled = true
end

local function window_end(tier, record, now)
  if tier.kind ~= BUCKET then
    local first, second = decode('>I6I6', (select(2, tier.charge(record, 0, now, tier.first, tier.second, tier.third))))
    return tier.kind == SLIDING_COUNTER and first + tier.first or second
  end
end

-- Settles, keeps and grants as `LeaseRequest` in stamp.rs says. `taken` is what is used and held besides.
-- Returns what the counter gains, what is set aside now, and for how long if that was granted.
function Leases:change(update, record, taken, is_banned, now)
  local tier, index = self.tier, #self + 1
  local id, is_new, spent, keep, least, want = decode('<dddddd', update.detail)
  for at, lease in ipairs(self) do
    index = lease.id == id and at or index
  end
  local lease = table.remove(self, index)
  if not lease and (is_new == 0 or #self >= MOST_LEASES) then
    return 0, 0, 0
  end
  lease = lease or { id = id, settled = 0, amount = 0 }
  local served = min(max(spent - lease.settled, 0), lease.amount)
  -- The books tell a lasting counter what was served.
  local added, lasts = tier.is_lasting and 0 or served, 0
  lease.settled, lease.amount = lease.settled + served, min(keep, lease.amount - served)

  self:add_up(now)
  local capacity = tier.capacity
  local room = min(floor(capacity / 100), capacity - floor(capacity / 10) - taken - added - self.overdue) - self.live
  if want > 0 and room >= max(least, lease.amount) and not (is_banned or self.is_recalled or lease.is_recalled) then
    -- A quarter stays for the next gateway.
    lease.amount = max(lease.amount, least, min(want, room - floor(room / 4)))
    local ends = window_end(tier, record, now)
    local kept = not tier.is_lasting and LASTS or update.is_copy and ABANDONED_AFTER
      or ends and ends - now or tier.first
    lease.ends = min(now + kept, ends or now + kept)
    lease.due = min(now + LASTS, lease.ends)
    lasts = lease.due - now
  end
  if lease.amount > 0 then
    table.insert(self, index, lease)
  end
  self.changed = true
  self:add_up(now)
  return added, lease.amount, lasts
end

-- What follows the record, and when the last of them ends.
function Leases:stored(now)
  local parts, last = { #self > 0 and FLAG or '' }, now
  for index, lease in ipairs(self) do
    parts[index + 1] = encode(LEASE, lease.id, lease.settled, lease.amount, lease.due, lease.ends,
      lease.is_recalled and 1 or 0)
    last = max(last, lease.ends)
  end
  return table.concat(parts), last
end

return Leases
