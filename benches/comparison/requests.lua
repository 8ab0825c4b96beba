-- wrk's script: users and paths take turns unless the load is skewed, and the totals come out as one line of JSON.
-- luacheck: globals delay
local users, paths, sent, drawn

-- A long run of users, of whom the nth comes with a chance in proportion to 1/n.
local function draw_by_zipf(count)
  local sums, run = { [0] = 0 }, {}
  for rank = 1, users do
    sums[rank] = sums[rank - 1] + 1 / rank
  end
  for index = 1, count do
    local point, low, high = math.random() * sums[users], 1, users
    while low < high do
      local middle = math.floor((low + high) / 2)
      low, high = sums[middle] < point and middle + 1 or low, sums[middle] < point and high or middle
    end
    run[index] = low
  end
  return run
end

function init(arguments)
  users, paths, sent = tonumber(arguments[1]), tonumber(arguments[2]), tonumber(arguments[3])
  drawn = arguments[5] == "True" and draw_by_zipf(200000)
  local pause = tonumber(arguments[4]) or 0
  if pause > 0 then
    delay = function() return math.random(0, pause) end
  end
end

function request()
  sent = sent + 1
  local user = drawn and drawn[sent % #drawn + 1] or sent % users
  return "GET /api/items-" .. sent % paths .. " HTTP/1.1\r\nHost: api.test\r\nX-User-Id: user-" .. user .. "\r\n\r\n"
end

function done(summary, latency)
  local errors = summary.errors
  io.write(string.format(
    '{"requests": %d, "seconds": %f, "refused": %d, "broken": %d, "median_us": %d, "p99_us": %d}\n',
    summary.requests, summary.duration / 1e6, errors.status,
    errors.connect + errors.read + errors.write + errors.timeout, latency:percentile(50), latency:percentile(99)))
end
