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
    queues = queues == 1, ban = ban > 0 and ban, has_holds = has_holds == 1, live = shadow == 0,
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

-- Reads one posting. Its place in `input` is all that is remembered of it: a table for each would cost more.
local function posting(at)
  local meter, index, cost = meters[input[at]], input[at + 1], input[at + 2]
  local counter = counters[index]
  if not counter and index > 0 then
    counter = meter.algorithm.open(KEYS[index], stored[index], meter)
    counters[index] = counter
  end
  local holds, held, ban = nil, 0, nil
  at = at + 3
  if meter.has_holds then
    holds, held, at = open_holds(input[at]), input[at + 1], at + 2
  end
  if meter.ban then
    ban, at = open_ban(input[at], meter), at + 1
  end
  return at, meter, counter, cost, holds, held, ban
end

local reply, replied = { now }, 1

local function decide(count, hold, charging)
  local first, passes = cursor, true
  for out = replied + 1, replied + 4 * count, 4 do
    local meter, counter, cost, holds, held, ban
    cursor, meter, counter, cost, holds, held, ban = posting(cursor)
    local algorithm = meter.algorithm
    local used, room = algorithm.used(counter, meter), meter.capacity - cost - held
    local taken = holds and used + holds.total or used
    local refusal, wait = 0, 0
    if used > room then
      refusal, wait = SPENT, algorithm.wait(counter, meter, room)
      if ban and ban.ends <= now then
        ban.ends, ban.changed = now + meter.ban, true
      end
    elseif taken > room then
      refusal, wait = HELD, SHORT_RETRY
    end
    if ban and ban.ends > now then
      refusal, wait = BANNED, math.max(refusal == SPENT and wait or 0, ban.ends - now)
    end
    passes = passes and (refusal == 0 or not meter.live)
    reply[out], reply[out + 1], reply[out + 2], reply[out + 3] = refusal, taken, 0, wait
  end

  for out = replied + 1, replied + 4 * count, 4 do
    local meter, counter, cost, holds, held, ban
    first, meter, counter, cost, holds, held, ban = posting(first)
    local algorithm = meter.algorithm
    if passes and charging and reply[out] == 0 then
      if meter.queues then
        reply[out + 3] = algorithm.wait(counter, meter, 0)
      end
      if cost > 0 then
        algorithm.add(counter, meter, cost)
        counter.limit = meter
      else
        Holds.set(holds, hold, held, true, true)
      end
      reply[out + 1] = reply[out + 1] + cost + held
    end
    local reset = algorithm.wait(counter, meter, 0)
    reply[out + 2] = ban and ban.ends - now > reset and ban.ends - now or reset
  end
  replied = replied + 4 * count
end

-- The operations that can't be refused. Each reports like a peek.
local function adjust(operation, hold)
  local meter, counter, cost, holds, held, ban
  cursor, meter, counter, cost, holds, held, ban = posting(cursor)
  local algorithm = meter.algorithm
  if held > 0 and (operation == SETTLE or operation == RENEW) then
    Holds.set(holds, hold, held, operation == RENEW)
  end
  if counter and (operation == SETTLE or operation == RESTORE) then
    local most = meter.capacity + (operation == SETTLE and 10 * meter.rate or 0)
    cost = math.min(cost, most - algorithm.used(counter, meter))
    if cost > 0 then
      algorithm.add(counter, meter, cost)
      counter.limit = meter
    end
  end
  local banned_for = ban and math.max(ban.ends - now, 0) or 0
  reply[replied + 1] = banned_for > 0 and BANNED or 0
  reply[replied + 2] = algorithm.used(counter, meter) + (holds and holds.total or 0)
  reply[replied + 3] = math.max(algorithm.wait(counter, meter, 0), banned_for)
  reply[replied + 4] = banned_for
  replied = replied + 4
end

local last = #input
while cursor < last do
  local operation, hold, count = input[cursor], input[cursor + 1], input[cursor + 2]
  cursor = cursor + 3
  if operation == DECIDE or operation == CHECK then
    decide(count, hold, operation == DECIDE)
  else
    for _ = 1, count do
      adjust(operation, hold)
    end
  end
end

for _, counter in pairs(counters) do
  local meter = counter.limit
  if meter then
    meter.algorithm.save(counter, lifetime(meter.algorithm.wait(counter, meter, 0)))
  end
end
for index, ban in pairs(bans) do
  if ban.changed then
    call('SET', KEYS[index], struct.pack(BAN_FORMAT, ban.ends), 'EX', lifetime(ban.ends - now))
  end
end
for _, holds in pairs(all_holds) do
  Holds.save(holds)
end

return cmsgpack.pack(reply)
