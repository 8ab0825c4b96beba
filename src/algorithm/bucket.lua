-- The twin of bucket.rs.
local FORMAT = '>I6I6I6I6'
local Bucket = {}

function Bucket.open(key, stored, limit)
  local used, drained, at, rate = 0, 0, now, 0
  if stored then
    used, drained, at, rate = struct.unpack(FORMAT, stored)
  end
  local latest = now + limit.window
  return { key = key, used = used, drained = drained, at = at > latest and latest or at, rate = rate,
    limit = at > latest and limit }
end

local function level(bucket, limit)
  local used, at = bucket.used, bucket.at
  if at >= now then
    return used, bucket.drained
  end
  local rate = bucket.rate > limit.rate and bucket.rate or limit.rate
  local gone, drained = scale(now - at, rate, bucket.drained, limit.window)
  if gone < used then
    return used - gone, drained
  end
  return 0, 0
end

Bucket.used = level

function Bucket.wait(bucket, limit, target)
  local used, drained = bucket.used, bucket.drained
  if bucket.at < now then
    used, drained = level(bucket, limit)
  end
  if used <= target then
    return 0
  end
  local window, rate = limit.window, bucket.rate > limit.rate and bucket.rate or limit.rate
  local draining = scale(used - target - 1, window, window - drained + rate - 1, rate)
  return (bucket.at > now and bucket.at - now or 0) + (draining < LONGEST_WAIT and draining or LONGEST_WAIT)
end

function Bucket.add(bucket, limit, cost)
  if bucket.at < now then
    bucket.used, bucket.drained = level(bucket, limit)
    bucket.at = now
  end
  bucket.used, bucket.rate = bucket.used + cost, limit.rate
end

function Bucket.save(bucket, seconds)
  call('SETEX', bucket.key, seconds, struct.pack(FORMAT, bucket.used, bucket.drained, bucket.at, bucket.rate))
end

return Bucket
