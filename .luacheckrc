-- The scripts run inside Redis.
std = "lua51"
read_globals = { "redis", "struct", "cmsgpack", "cjson", "bit", "KEYS", "ARGV" }
max_line_length = 120

-- The counting script's files are joined into one chunk, where they see the locals of those before them.
local joined = { "call", "input", "now", "lifetime", "scale", "ring_expiry", "LONGEST_WAIT" }
files["src/algorithm"] = { read_globals = joined }
files["src/store/redis/script"] = {
  read_globals = joined,
}
files["src/store/redis/script/operations.lua"] = {
  read_globals = { "load_bucket", "load_fixed_window", "load_sliding_counter", "load_sliding_log", "load_holds" },
}
files["src/store/redis/script/prelude.lua"] = { ignore = { "211/struct", "211/lifetime", "211/LONGEST_WAIT" } }

files["benches/comparison/requests.lua"] = { globals = { "init", "request", "done" } }
