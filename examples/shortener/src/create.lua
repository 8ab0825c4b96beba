-- Links a URL to a new code, unless it has one. Returns the URL's code, or if the new one is taken,
-- the latest tick that this machine has used.
local code_of_url, url_of_code, latest_tick = KEYS[1], KEYS[2], KEYS[3]
local url, code, tick = ARGV[1], ARGV[2], ARGV[3]

local known = redis.call("GET", code_of_url)
if known then
    return { known, false }
end

local latest = redis.call("GET", latest_tick) or "0"
if not redis.call("SET", url_of_code, url, "NX") then
    return { false, latest }
end
redis.call("SET", code_of_url, code)
if tonumber(tick) > tonumber(latest) then
    redis.call("SET", latest_tick, tick)
end
return { code, false }
