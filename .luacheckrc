-- The scripts run inside Redis.
std = "lua51"
read_globals = { "redis", "struct", "cmsgpack", "cjson", "bit", "KEYS", "ARGV" }
max_line_length = 120

-- A file of the counting script is put where it is required, and sees the locals that batch.lua has declared by then.
local everywhere = { "call", "decode", "encode", "now" }
files["src/algorithm"] = { read_globals = everywhere }
files["src/store/redis/script"] = { read_globals = everywhere }
files["src/store/redis/script/holds.lua"] = { read_globals = { "expiry" } }
files["src/store/redis/script/requests.lua"] = {
  read_globals = { "input", "counters", "requests_at", "algorithm", "LOG", "SlidingLog", "expiry", "records" },
  globals = { "changed", "lives" },
}
files["src/store/redis/script/batch.lua"] = { ignore = { "211/requests_at" } }

files["benches/comparison/requests.lua"] = { globals = { "init", "request", "done" } }
