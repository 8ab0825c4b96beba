-- Takes a batch's requests one by one: the twin of memory/account.rs. It fills `changed` and `lives`, and returns the
-- verdicts, and a function that writes the bans and holds.
local DECIDE, CHECK, SETTLE, RESTORE, RENEW = 1, 2, 4, 5, 6
local SPENT, HELD, BANNED = 1, 2, 3
local BAN_FORMAT = '>I6'

-- Meters by their place in the input; holds and bans by that of their key.
local meters, all_holds, bans = {}, {}, {}
local Holds

local function open_meter(at)
  local kind, window, rate, detail, capacity, _, ban, shadow = decode('<dddddddd', input, at)
  meters[at] = { charge = kind > 0 and algorithm(kind), is_log = kind == LOG, window = window, rate = rate,
    detail = detail, capacity = capacity, ban = ban, shadow = shadow == 1 }
  return meters[at]
end

local function open_holds(index)
  Holds = Holds or require('holds')
  all_holds[index] = all_holds[index] or Holds.open(KEYS[index])
  return all_holds[index]
end

local function open_ban(index, meter)
  local ban = bans[index] or { ends = records[index] and decode(BAN_FORMAT, records[index]) or 0 }
  if ban.ends > now + meter.ban then
    ban.ends, ban.changed = now + meter.ban, true
  end
  bans[index] = ban
  return ban
end

local function charge(index, meter, cost)
  return meter.charge(changed[index] or records[index], cost, meter.window, meter.rate, meter.detail)
end

local verdicts, cursor = {}, requests_at

-- Applies `operation` to the next `count` postings, and returns whether they all pass. Each is checked on the way
-- into the recursion and charged on the way out, when the verdict is known; a table for each would cost more.
local function apply(operation, hold, count, passes)
  local meter_at, index, holds_key, ban_key, cost, held, next_at = decode('<dddddd', input, cursor)
  local meter = meters[meter_at] or open_meter(meter_at)
  local holds = holds_key > 0 and open_holds(counters + holds_key)
  local ban = ban_key > 0 and open_ban(counters + ban_key, meter)
  local place = #verdicts + 1
  cursor, verdicts[place] = next_at, ''

  local used, charged, life, rewound = 0, nil, nil, false
  if index > 0 then
    used, charged, life, rewound = charge(index, meter, cost)
  end
  local refusal, log_wait = 0, 0
  if operation <= CHECK then
    local room = meter.capacity - cost - held
    if used > room then
      refusal, log_wait = SPENT, meter.is_log and SlidingLog.wait(KEYS[index], used - room) or 0
      if ban and ban.ends <= now then
        ban.ends, ban.changed = now + meter.ban, true
      end
    elseif holds and used + holds.total > room then
      refusal = HELD
    end
  end
  local banned_for = ban and ban.ends > now and ban.ends - now or 0
  if banned_for > 0 then
    refusal = BANNED
  end

  passes = passes and (refusal == 0 or meter.shadow)
  if count > 1 then
    passes = apply(operation, hold, count - 1, passes)
  end

  local due = 0
  if operation == DECIDE and passes and refusal == 0 then
    due = cost
    if held > 0 then
      Holds.set(holds, hold, held, true, true)
    end
  elseif held > 0 and (operation == SETTLE or operation == RENEW) then
    Holds.set(holds, hold, held, operation == RENEW)
  end
  if index > 0 then
    if operation == SETTLE or operation == RESTORE then
      local most = meter.capacity + (operation == SETTLE and 10 * meter.rate or 0)
      due = math.max(0, math.min(cost, most - used))
    end
    if due > 0 or rewound then
      if due ~= cost then
        charged, life = select(2, charge(index, meter, due))
      end
      changed[index], lives[index] = charged, life
    end
  end
  verdicts[place] = encode('<ddddd', refusal, index > 0 and due or 0, holds and holds.total or 0, banned_for, log_wait)
  return passes
end

while cursor <= #input do
  local operation, hold, count
  operation, hold, count, cursor = decode('<ddd', input, cursor)
  apply(operation, hold, count, true)
end

return table.concat(verdicts), function()
  for index, ban in pairs(bans) do
    if ban.changed then
      call('SETEX', KEYS[index], expiry(ban.ends - now), encode(BAN_FORMAT, ban.ends))
    end
  end
  for _, holds in pairs(all_holds) do
    Holds.save(holds)
  end
end
