-- One gateway's part in dividing an upstream's capacity. KEYS[1] is a hash. It has a field for each gateway, with what
-- that holds and what it reports, and one for each rate, with the time of its next turn.
local key, own, report, bids = KEYS[1], 'gateway:' .. ARGV[1], ARGV[2], cjson.decode(ARGV[3])
local SILENCE, HORIZON = 10, 0.2

local time = redis.call('TIME')
local now = time[1] + time[2] / 1e6
local function exact(number)
  return string.format('%.6f', number)
end

local held, turns, peers, is_known, last_turn = {}, {}, {}, 0, now
local fields = redis.call('HGETALL', key)
for index = 1, #fields, 2 do
  local field, value = fields[index], fields[index + 1]
  local gateway = field:match('^gateway:(.*)')
  local entry = gateway and cjson.decode(value) or { time = tonumber(value) }
  if entry.time + SILENCE < now then
    redis.call('HDEL', key, field)
  elseif not gateway then
    turns[field], last_turn = entry.time, math.max(last_turn, entry.time)
  elseif field == own then
    is_known = 1
  else
    for name, amount in pairs(entry.holds) do
      held[name] = (held[name] or 0) + amount
    end
    peers[#peers + 1] = { gateway, exact(now - entry.time), entry.report }
  end
end

local holds, grants = {}, {}
for index, bid in ipairs(bids) do
  local amount = math.max(0, math.min(bid.claims, bid.total - (held[bid.name] or 0)))
  -- Until the gateway has this answer, it may use what it had.
  holds[bid.name] = math.max(amount, bid.holds)

  local first = math.max(turns['turn:' .. bid.name] or 0, now)
  -- Only a lower rate, from before a reload, can have put a turn so far off.
  if bid.interval > 0 and first > now + 2 * HORIZON + bid.interval then
    first = now + bid.interval
    redis.call('HSET', key, 'turn:' .. bid.name, exact(first))
  end
  local booked = first <= now + HORIZON and bid.turns or 0
  if booked > 0 then
    local next_turn = first + booked * bid.interval + 1e-6
    redis.call('HSET', key, 'turn:' .. bid.name, exact(next_turn))
    last_turn = math.max(last_turn, next_turn)
  end
  grants[index] = { exact(amount), booked, exact(first - now) }
end

redis.call('HSET', key, own, cjson.encode({ time = now, holds = holds, report = report }))
redis.call('EXPIRE', key, math.ceil(last_turn - now) + SILENCE)
return { exact(now), is_known, grants, peers }
