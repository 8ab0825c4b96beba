-- The twin of sliding_counter.rs.
local FORMAT = '>I6I6I6'
local SlidingCounter = {}

function SlidingCounter.open(key, stored, limit)
  local window = limit.window
  local start, current, previous = 0, 0, 0
  if stored then
    start, current, previous = struct.unpack(FORMAT, stored)
  end
  local too_far = start >= now + window
  if too_far then
    start, current, previous = now - now % window, current + previous, 0
  elseif now >= start + 2 * window then
    start, current, previous = now - now % window, 0, 0
  elseif now >= start + window then
    start, current, previous = start + window, 0, current
  end
  local overlap = scale(previous, now > start and start + window - now or window, 0, window)
  return { key = key, start = start, current = current, previous = previous, overlap = overlap,
    limit = too_far and limit }
end

function SlidingCounter.used(counter)
  return counter.current + counter.overlap
end

function SlidingCounter.wait(counter, limit, target)
  local window, current = limit.window, counter.current
  if current + counter.overlap <= target then
    return 0
  elseif current <= target then
    return counter.start + window - scale(target - current, window, window - 1, counter.previous) - now
  end
  return counter.start + 2 * window - scale(target, window, window - 1, current) - now
end

function SlidingCounter.add(counter, _, cost)
  counter.current = counter.current + cost
end

function SlidingCounter.save(counter, seconds)
  call('SETEX', counter.key, seconds, struct.pack(FORMAT, counter.start, counter.current, counter.previous))
end

return SlidingCounter
