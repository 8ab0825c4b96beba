-- Decides a batch of requests, in order, at one moment, and reads and writes each counter once. Everything is decided
-- before anything is written, since a failed script is not rolled back. mod.rs describes the input and the reply.
--
-- The files that this one requires see the locals declared before. Requiring runs the file, so it is put off.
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
local LOG = 4
local SlidingLog

-- An algorithm is a function of a counter's record, a cost, and the limit's window, rate and detail. It returns the
-- usage before the charge, the record after it, how long that matters, and whether the clock had stepped far back.
local function algorithm(kind)
  if kind == LOG then
    SlidingLog = SlidingLog or require('sliding_log')
    return SlidingLog.charge
  end
  return kind == 1 and require('bucket') or kind == 2 and require('fixed_window') or require('sliding_counter')
end

-- The expiry of a record that matters for `life` more. Redis is slow to print numbers.
local last_seconds, last_text
local function expiry(life)
  local seconds = life / 1000 + 1 + spare_seconds
  seconds = seconds - seconds % 1
  if seconds ~= last_seconds then
    last_seconds, last_text = seconds, string.format('%d', seconds)
  end
  return last_text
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
do
  local meter, kind, window, rate, detail, capacity, record_size, blank, charge, used
  for index = 1, counters do
    local its_meter, demand = decode('<dd', input, counters_at + 16 * (index - 1))
    if its_meter ~= meter then
      local last_kind = kind
      kind, window, rate, detail, capacity, record_size = decode('<dddddd', input, its_meter)
      meter, charge = its_meter, kind == last_kind and charge or algorithm(kind)
      blank = ('\0'):rep(record_size)
    end
    local record = kind == LOG and SlidingLog.read(KEYS[index], window) or records[index] or blank
    if #record ~= record_size then -- The reply has no separators, so a stray length would spoil all of it.
      record = #record > record_size and record:sub(1, record_size) or blank
    end
    records[index] = record
    if all_fit then
      used, changed[index], lives[index] = charge(record, demand, window, rate, detail)
      all_fit = used + demand <= capacity
    end
  end
end

local verdicts, write_bans_and_holds = '', nil
if not all_fit then
  changed = {}
  verdicts, write_bans_and_holds = require('requests')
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
if write_bans_and_holds then
  write_bans_and_holds()
end

return encode('<d', now) .. table.concat(records, '', 1, counters) .. verdicts
