-- Decides a batch of requests, in order, at one moment, and reads and writes each counter once. Everything is decided
-- before anything is written, since a failed script is not rolled back. mod.rs describes the input and the reply.
--
-- Requiring a file runs it, on every call, so each is required only where it is needed.
local call, decode, encode, KEYS, input = redis.call, struct.unpack, struct.pack, KEYS, ARGV[1]
local now, earliest, latest, counters, counters_at, requests_at, is_plain = decode('<ddddddd', input)

local spare_seconds = 86400 -- Redis expires keys by its own clock, not by one that is handed in.
if now == 0 then
  local time = call('TIME')
  local millis = time[2] / 1000
  now, spare_seconds = time[1] * 1000 + (millis - millis % 1), 1
end

-- The call's calendar windows were worked out for another time. Nothing has run, so the gateway can try again.
if now < earliest or now >= latest then
  return encode('<d', now)
end

local CENTURY = 36500 * 86400000
local BUCKET, FIXED_WINDOW, SLIDING_COUNTER, LOG = 1, 2, 3, 4
local SlidingLog

-- An algorithm is a function of a counter's record, a cost, the time and up to three parameters of its own. It returns
-- the usage before the charge, the record after it, how long that matters, and whether the clock had stepped far back.
local algorithms = {}
local function algorithm(kind)
  if kind == LOG then
    SlidingLog = SlidingLog or require('sliding_log')
    return SlidingLog.charge
  end
  algorithms[kind] = algorithms[kind] or kind == BUCKET and require('bucket')
    or kind == FIXED_WINDOW and require('fixed_window') or kind == SLIDING_COUNTER and require('sliding_counter')
    or require('billing_month')
  return algorithms[kind]
end

-- The expiry of a record that matters for `life` more. Redis is slow to print numbers.
local printed = {}
local function expiry(life)
  local seconds = life / 1000 + 1 + spare_seconds
  seconds = seconds - seconds % 1
  local text = printed[seconds]
  if not text then
    text = string.format('%d', seconds)
    printed[seconds] = text
  end
  return text
end

-- Keys that hold no string come back as false. `unpack` has a limit, hence the chunks.
local records = call('MGET', unpack(KEYS, 1, #KEYS < 1000 and #KEYS or 1000))
for first = 1001, #KEYS, 1000 do
  for index, value in ipairs(call('MGET', unpack(KEYS, first, math.min(#KEYS, first + 999)))) do
    records[first + index - 1] = value
  end
end

-- A plain batch is first tried as a whole. Nearly always it fits, and then so does each of its requests.
local all_fit, changed, lives = is_plain == 1, {}, {}
-- The keys that MGET did not find. And for each key that holds anything but a bare record, what follows the record.
local absent, irregular
-- The indexes of the counters that do not exist.
local missing = {}
do
  local tier, kind, capacity, record_size, first, second, third, blank, charge, used
  for index = 1, counters do
    local its_tier, demand = decode('<dd', input, counters_at + 16 * (index - 1))
    if its_tier ~= tier then
      kind, capacity, record_size, first, second, third = decode('<dddddd', input, its_tier)
      tier, charge = its_tier, algorithms[kind] or algorithm(kind)
      blank = ('\0'):rep(record_size)
    end
    local record = records[index]
    if kind == LOG then
      local is_log, summary, is_missing = pcall(SlidingLog.read, KEYS[index], now, first)
      record = is_log and summary or ''
      records[index], missing[index] = record, is_missing
    elseif not record then
      absent = absent or {}
      record, records[index], absent[#absent + 1], missing[index] = blank, blank, KEYS[index], true
    end
    if #record ~= record_size then
      irregular, all_fit = irregular or {}, false
      irregular[KEYS[index]] = record:sub(record_size + 1)
      records[index] = #record > record_size and record:sub(1, record_size) or blank
    elseif all_fit then
      used, changed[index], lives[index] = charge(record, demand, now, first, second, third)
      all_fit = used + demand <= capacity
    end
  end
end

-- MGET takes a key of another type for an absent one.
for first = 1, absent and #absent or 0, 1000 do
  local last = #absent < first + 999 and #absent or first + 999
  if call('EXISTS', unpack(absent, first, last)) > 0 then
    irregular, all_fit = irregular or {}, false
    for index = first, last do
      irregular[absent[index]] = call('EXISTS', absent[index]) == 1 and '' or nil
    end
  end
end

local effects, write_other_keys = all_fit and '', nil
local stamps_at = counters_at + 16 * counters
if all_fit and stamps_at < requests_at then
  effects, write_other_keys = require('stamps')(input, stamps_at, requests_at, KEYS, counters, missing, now, expiry)
end
if not effects then
  changed, lives = {}, {}
  effects, write_other_keys = require('requests')({
    input = input, requests_at = requests_at, now = now, keys = KEYS, counters = counters,
    records = records, changed = changed, lives = lives, irregular = irregular or {}, missing = missing,
    algorithm = algorithm, log = SlidingLog, expiry = expiry,
  })
end

for index = 1, counters do
  local record, life = changed[index], lives[index]
  if record then
    local seconds = expiry(life < CENTURY and life or CENTURY)
    if not (SlidingLog and SlidingLog.write(KEYS[index], record, seconds)) then
      call('SETEX', KEYS[index], seconds, record)
    end
  end
end
if write_other_keys then
  write_other_keys()
end

return encode('<d', now) .. table.concat(records, '', 1, counters) .. effects
