-- The twin of memory/account.rs: reads the requests, applies their operations, and writes each record once.
local DECIDE, CHECK, SETTLE, RESTORE, RENEW = 1, 2, 4, 5, 6
local SPENT, HELD, BANNED = 1, 2, 3
local SHORT_RETRY, BAN_FORMAT = 1000, '>I6'
local KEYS = KEYS

-- Algorithms are set up only when a call uses them. A counter whose `limit` is set has changed, and is saved.
local function nothing()
  return 0
end
local CONCURRENCY = { used = nothing, wait = nothing }
local ALGORITHMS = { load_bucket, load_fixed_window, load_sliding_counter, load_sliding_log }

local meters, cursor = {}, 5
for index = 1, input[4] do
  local kind, window, rate, capacity, slots, calendar_end, queues, ban, has_holds, shadow =
    unpack(input, cursor, cursor + 9)
  meters[index] = {
    algorithm = kind > 0 and ALGORITHMS[kind]() or CONCURRENCY,
    window = window, rate = rate, capacity = capacity, slots = slots, calendar_end = calendar_end,
    queues = queues == 1, ban = ban > 0 and ban, has_holds = has_holds == 1, shadow = shadow == 1,
  }
  cursor = cursor + 10
end

-- Keys that hold no string come back as false. `unpack` has a limit, hence the chunks.
local stored = call('MGET', unpack(KEYS, 1, math.min(#KEYS, 1000)))
for first = 1001, #KEYS, 1000 do
  for index, value in ipairs(call('MGET', unpack(KEYS, first, math.min(#KEYS, first + 999)))) do
    stored[first + index - 1] = value
  end
end

-- Open records, by the index of their key.
local counters, all_holds, bans = {}, {}, {}
local Holds

local function open_holds(index)
  Holds = Holds or load_holds()
  all_holds[index] = all_holds[index] or Holds.open(KEYS[index])
  return all_holds[index]
end

local function open_ban(index, meter)
  local ban = bans[index] or { ends = stored[index] and struct.unpack(BAN_FORMAT, stored[index]) or 0 }
  if ban.ends > now + meter.ban then
    ban.ends, ban.changed = now + meter.ban, true
  end
  bans[index] = ban
  return ban
end

local reply, replied = { now }, 1

-- Applies `operation` to the next `count` postings, and returns whether they all pass. Each is checked on the way
-- into the recursion and charged on the way out, when the verdict is known; a table for each would cost more.
local function apply(operation, hold, count, passes)
  local at, out = cursor, replied
  local meter, index, cost = meters[input[at]], input[at + 1], input[at + 2]
  local algorithm, counter = meter.algorithm, counters[index]
  if not counter and index > 0 then
    counter = algorithm.open(KEYS[index], stored[index], meter)
    counters[index] = counter
  end
  local held, holds, ban = 0, nil, nil
  if meter.has_holds then
    holds, held, at = open_holds(input[at + 3]), input[at + 4], at + 2
  end
  if meter.ban then
    ban, at = open_ban(input[at + 3], meter), at + 1
  end
  cursor, replied = at + 3, out + 4

  local used, refusal, wait = algorithm.used(counter, meter), 0, 0
  if operation <= CHECK then
    local room = meter.capacity - cost - held
    if used > room then
      refusal, wait = SPENT, algorithm.wait(counter, meter, room)
      if ban and ban.ends <= now then
        ban.ends, ban.changed = now + meter.ban, true
      end
    elseif holds and used + holds.total > room then
      refusal, wait = HELD, SHORT_RETRY
    end
  end
  local banned_for = ban and ban.ends - now or 0
  if banned_for > 0 then
    refusal, wait = BANNED, math.max(refusal == SPENT and wait or 0, banned_for)
  end
  reply[out + 1], reply[out + 2], reply[out + 3], reply[out + 4] = refusal, 0, 0, wait

  passes = passes and (refusal == 0 or meter.shadow)
  if count > 1 then
    passes = apply(operation, hold, count - 1, passes)
  end

  if operation == DECIDE and passes and refusal == 0 then
    if meter.queues then
      reply[out + 4] = algorithm.wait(counter, meter, 0)
    elseif held > 0 then
      Holds.set(holds, hold, held, true, true)
    end
  else
    cost = counter and operation == SETTLE and math.min(cost, meter.capacity + 10 * meter.rate - used)
      or counter and operation == RESTORE and math.min(cost, meter.capacity - used)
      or 0
    if held > 0 and (operation == SETTLE or operation == RENEW) then
      Holds.set(holds, hold, held, operation == RENEW)
    end
  end
  if cost > 0 then
    algorithm.add(counter, meter, cost)
    used = used + cost
  end
  local reset = algorithm.wait(counter, meter, 0)
  if cost > 0 then
    counter.limit, counter.reset = meter, reset
  end
  reply[out + 2], reply[out + 3] = holds and used + holds.total or used, banned_for > reset and banned_for or reset
  return passes
end

local last = #input
while cursor < last do
  local at = cursor
  cursor = at + 3
  apply(input[at], input[at + 1], input[at + 2], true)
end

for _, counter in pairs(counters) do
  local meter = counter.limit
  if meter then
    meter.algorithm.save(counter, lifetime(counter.reset or meter.algorithm.wait(counter, meter, 0)))
  end
end
for index, ban in pairs(bans) do
  if ban.changed then
    call('SETEX', KEYS[index], lifetime(ban.ends - now), struct.pack(BAN_FORMAT, ban.ends))
  end
end
for _, holds in pairs(all_holds) do
  Holds.save(holds)
end

return cmsgpack.pack(reply)
