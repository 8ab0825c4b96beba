-- Notes a plain batch that fits on the marks of its stamps. Returns the end of the reply and a function that writes the
-- marks, or nothing if a request is to be taken by itself after all.
local decode, encode, Credits = struct.unpack, struct.pack, require('credits')
local BALANCES = '\1'

return function(input, at, stop, keys, counters, missing, now, expiry)
  local opened, reply = {}, { BALANCES }
  while at < stop do
    local counter, key, counted, field, slip, life, is_copy, needs_copy
    counter, key, counted, field, slip, life, is_copy, needs_copy, at = decode('<I4I4dc9ddBB', input, at)
    local is_readable, credits = true, opened[key]
    if not credits then
      is_readable, credits = pcall(Credits.open, keys[counters + key], now, field)
    end
    if not is_readable or is_copy == 1 and missing[counter] or needs_copy == 1 and not credits.version then
      return
    end
    local mark = credits:mark(field, slip, now)
    if not mark or mark.is_closed then
      return
    end
    credits:note(field, mark, life, counted, 0, 0, 0, now)
    opened[key] = credits
    reply[#reply + 1] = encode('<dd', credits.total, credits.debt and credits.debt + 1 or 0)
  end
  return table.concat(reply), function()
    for _, credits in pairs(opened) do
      credits:save(expiry)
    end
  end
end
