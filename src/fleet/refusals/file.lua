-- Files refusals in the hash KEYS[1], each under a clue, unless a later one is there. The sorted set KEYS[2] has their
-- times. ARGV has the most to keep, the time before which none is kept, the seconds that the keys last, and
-- then for each refusal its clue, its time and itself.
local refusals, times = KEYS[1], KEYS[2]
local most, too_old, lasts = tonumber(ARGV[1]), ARGV[2], ARGV[3]

for at = 4, #ARGV, 3 do
  if tonumber(redis.call('ZSCORE', times, ARGV[at]) or 0) <= tonumber(ARGV[at + 1]) then
    redis.call('ZADD', times, ARGV[at + 1], ARGV[at])
    redis.call('HSET', refusals, ARGV[at], ARGV[at + 2])
  end
end

local excess = redis.call('ZCARD', times) - most
local oldest = excess > 0 and redis.call('ZRANGEBYSCORE', times, '-inf', '+inf', 'LIMIT', 0, math.min(excess, 1000))
  or redis.call('ZRANGEBYSCORE', times, '-inf', too_old, 'LIMIT', 0, 100)
if #oldest > 0 then
  redis.call('HDEL', refusals, unpack(oldest))
  redis.call('ZREM', times, unpack(oldest))
end
redis.call('EXPIRE', refusals, lasts)
redis.call('EXPIRE', times, lasts)
