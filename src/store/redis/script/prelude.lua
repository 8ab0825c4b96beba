-- One call decides a batch of requests, in order, at one moment. mod.rs joins the script's files and describes the
-- input and the reply. Everything is decided before anything is written, since a failed script is not rolled back.
local call, struct = redis.call, struct
local input = cmsgpack.unpack(ARGV[1])

local LONGEST_WAIT = 36500 * 86400000

local now, spare_seconds = input[1], 86400 -- Redis expires keys by its own clock, not by one that is handed in.
if now == 0 then
  local time = call('TIME')
  now, spare_seconds = time[1] * 1000 + math.floor(time[2] / 1000), 1
end

-- The call's calendar windows were worked out for another time. Nothing has run, so the gateway can try again.
if now < input[2] or now >= input[3] then
  return cmsgpack.pack({ now })
end

-- The expiry of a record that matters for `wait` more. Redis is slow to print numbers, so each is printed once.
local printed = {}
local function lifetime(wait)
  local seconds = (wait - wait % 1000) / 1000 + 1 + spare_seconds
  local text = printed[seconds]
  if not text then
    text = string.format('%d', seconds)
    printed[seconds] = text
  end
  return text
end
