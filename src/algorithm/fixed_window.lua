-- The twin of fixed_window.rs.
local FORMAT = '>I6I6'
local FixedWindow = {}

function FixedWindow.open(key, stored, limit)
  local used, ends = 0, 0
  if stored then
    used, ends = struct.unpack(FORMAT, stored)
  end
  local too_far = ends > now + 2 * limit.window
  if ends <= now then
    used = 0
  end
  if ends <= now or too_far then
    -- Lua knows no time zones, so the gateway says when a calendar window ends.
    ends = limit.calendar_end > 0 and limit.calendar_end or now - now % limit.window + limit.window
  end
  return { key = key, used = used, ends = ends, limit = too_far and limit }
end

function FixedWindow.used(window)
  return window.used
end

function FixedWindow.wait(window, _, target)
  return window.used > target and window.ends - now or 0
end

function FixedWindow.add(window, _, cost)
  window.used = window.used + cost
end

function FixedWindow.save(window, seconds)
  call('SETEX', window.key, seconds, struct.pack(FORMAT, window.used, window.ends))
end

return FixedWindow
