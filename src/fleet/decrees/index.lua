-- Adds members to the sorted set KEYS[1], each scored by its end, and returns how many had room. A member that
-- has ended is removed. ARGV has the time, the most members, the seconds that the keys last, and then the pairs.
--
-- For a decree, KEYS[2] is the version and KEYS[3] the decree. The last two of ARGV are their values.
local index, version_key, own_key = KEYS[1], KEYS[2], KEYS[3]
local now, most, lasts = tonumber(ARGV[1]), tonumber(ARGV[2]), ARGV[3]

redis.call('ZREMRANGEBYSCORE', index, '-inf', now)
local room, taken = most - redis.call('ZCARD', index), 0
for at = 4, #ARGV - (own_key and 2 or 0), 2 do
  local member, ends = ARGV[at], tonumber(ARGV[at + 1])
  if ends <= now then
    taken = taken + 1
    redis.call('ZREM', index, member)
  elseif room > 0 or redis.call('ZSCORE', index, member) then
    room, taken = room - redis.call('ZADD', index, ends, member), taken + 1
  end
end
redis.call('EXPIRE', index, lasts)

if own_key and taken > 0 then
  redis.call('SETEX', version_key, lasts, ARGV[#ARGV - 1])
  redis.call('SETEX', own_key, math.ceil(math.max(ARGV[5] - now, 0) / 1000) + 1, ARGV[#ARGV])
end
return taken
