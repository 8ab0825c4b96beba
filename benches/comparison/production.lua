-- wrk's script for the production case: the requests in a file take turns.
-- luacheck: globals init request
dofile((debug.getinfo(1, "S").source:sub(2):gsub("production%.lua$", "requests.lua")))

local requests, sent = {}, 0

function init(arguments)
  for head in io.open(arguments[1], "rb"):read("*a"):gmatch(".-\r\n\r\n") do
    requests[#requests + 1] = head
  end
  sent = tonumber(arguments[2])
end

function request()
  sent = sent + 1
  return requests[sent % #requests + 1]
end
