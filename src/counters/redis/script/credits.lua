-- One client's credits under one rule, and the marks of the slips that charge it: the twin of credits.rs and of
-- memory/purse.rs. They are one hash. Its field `grants` lists each expiry and the amount that has it, soonest first.
local call, decode, encode = redis.call, struct.unpack, struct.pack
local GRANT, GRANT_SIZE, NUMBER, NEVER = '>I6I6', 12, '>I6', 2 ^ 48 - 1
local MARK, MARK_SIZE, MARK_FIELD_SIZE = '>I6I6i6i6I6I6i6I6I6I6B', 61, 9
local MOST_CREDITS, MOST_EXPIRIES = 1e12, 500
local MARK_LASTS, LATE_MARK_LASTS = 86400000, 90 * 86400000
local Credits = {}
Credits.__index = Credits

local function parse_mark(stored)
  assert(#stored == MARK_SIZE)
  local slip, time, counted, credits, overage, expires, late_counted, late_units, late_credits, late_overage, closed =
    decode(MARK, stored)
  return { slip = slip, time = time, counted = counted, credits = credits, overage = overage, expires = expires,
    late_counted = late_counted, late_units = late_units, late_credits = late_credits, late_overage = late_overage,
    is_closed = closed == 1 }
end

local function set_grants(credits, stored, now)
  assert(#stored % GRANT_SIZE == 0)
  credits.total, credits.grants = 0, {}
  for at = 1, #stored, GRANT_SIZE do
    local expires, amount = decode(GRANT, stored, at)
    if expires > now then
      credits.total = credits.total + amount
      table.insert(credits.grants, { expires = expires, amount = amount })
    end
  end
  assert(credits.total <= MOST_CREDITS)
end

-- `debt` is nil until the client has had a grant. `marks` has false for a field that is known to be absent.
local function parse(key, now, found, field)
  local credits = setmetatable({ key = key, marks = {}, changed_marks = {}, was_kept = found[2] }, Credits)
  set_grants(credits, found[1] or '', now)
  credits.debt = found[2] and decode(NUMBER, found[2]) or found[1] and found[1] ~= '' and 0 or nil
  credits.version = found[3] and decode(NUMBER, found[3]) or nil
  if field then
    credits.marks[field] = found[4] and parse_mark(found[4])
  end
  return credits
end

-- Raises an error if the key can't be read or holds something else. `field` is that of a mark that will be wanted.
function Credits.open(key, now, field)
  return parse(key, now, call('HMGET', key, 'grants', 'debt', 'version', field or ''), field)
end

-- Raises an error only if the key holds something else. A server may refuse to read a key that the call has not
-- declared, as a Cluster does while the slot moves. That must not lift the limit of everyone who is over it.
function Credits.open_or_none(key, now)
  local found = redis.pcall('HMGET', key, 'grants', 'debt')
  assert(not (found.err and found.err:find('WRONGTYPE')))
  return parse(key, now, found)
end

-- Takes up to `wanted` from those that expire first, and returns how many it took and when the last expires.
function Credits:spend(wanted)
  local spent = math.min(wanted, self.total)
  local rest, last = spent, 0
  while rest > 0 do
    local grant = self.grants[1]
    local part = math.min(rest, grant.amount)
    rest, grant.amount, last, self.changed = rest - part, grant.amount - part, grant.expires, true
    if grant.amount == 0 then
      table.remove(self.grants, 1)
    end
  end
  self.total = self.total - spent
  return spent, last
end

-- As `spend`, but a client that has had a grant owes what it lacks. That counts as taken too.
function Credits:charge(cost)
  local spent, last = self:spend(cost)
  local owed = self.debt and math.min(cost - spent, MOST_CREDITS - self.debt) or 0
  if owed > 0 then
    self.debt, self.changed = self.debt + owed, true
  end
  return spent + owed, spent == 0 and owed > 0 and NEVER or last
end

-- Pays the debt first. Returns false, and changes nothing, if the rest would pass a bound.
function Credits:add(amount, expires, now)
  local grants, index, debt = self.grants, 1, self.debt or 0
  local rest = expires > now and amount - debt or 0
  if rest > 0 then
    while grants[index] and grants[index].expires < expires do
      index = index + 1
    end
    local is_new = not grants[index] or grants[index].expires > expires
    if self.total + rest > MOST_CREDITS or is_new and #grants >= MOST_EXPIRIES then
      return false
    elseif is_new then
      table.insert(grants, index, { expires = expires, amount = 0 })
    end
    grants[index].amount, self.total = grants[index].amount + rest, self.total + rest
  end
  self.debt, self.changed = math.max(debt - amount, 0), true
  return true
end

function Credits:replace(grants, debt, version, now)
  set_grants(self, grants, now)
  self.debt, self.version, self.changed = debt, version, true
end

local function blank_mark(slip, now)
  return { slip = slip, time = now, counted = 0, credits = 0, overage = 0, expires = 0, late_counted = 0,
    late_units = 0, late_credits = 0, late_overage = 0 }
end

-- The mark of a slip, which is stored once it has been changed. Nil if a later slip has taken its place.
function Credits:mark(field, slip, now)
  local mark = self.marks[field]
  if mark == nil then
    local stored = call('HMGET', self.key, field)[1]
    mark = stored and #stored == MARK_SIZE and parse_mark(stored)
  end
  if not mark or mark.slip < slip then
    local is_first = not mark or mark.is_first
    mark = blank_mark(slip, now)
    mark.is_new, mark.is_first = true, is_first
  end
  self.marks[field] = mark
  return mark.slip == slip and mark or nil
end

function Credits:change_mark(field, mark, life)
  self.marks[field], self.changed_marks[field] = mark, true
  if mark and mark.is_new then
    self.life = math.max(self.life or 0, life)
  end
end

-- Adds to a mark. Without a database nothing else removes old marks, so a gateway's first does.
function Credits:note(field, mark, life, counted, credits, overage, expire, now)
  if counted == 0 and credits == 0 and overage == 0 then
    return
  end
  mark.counted, mark.credits, mark.overage = mark.counted + counted, mark.credits + credits, mark.overage + overage
  mark.time, mark.expires = now, math.max(mark.expires, expire)
  self:change_mark(field, mark, life)
  if mark.is_first and not self.version then
    mark.is_first = false
    for other, old in pairs(self:all_marks()) do
      if old and old.time + (old.late_units > 0 and LATE_MARK_LASTS or MARK_LASTS) <= now then
        self:change_mark(other, false)
      end
    end
  end
end

-- Closes a mark, and forgets its amounts.
function Credits:clear_mark(field, mark, life)
  local cleared = blank_mark(mark.slip, mark.time)
  cleared.is_closed, cleared.is_new = true, mark.is_new
  self:change_mark(field, cleared, life)
end

-- By their fields. Some are false.
function Credits:all_marks()
  if not self.has_all_marks then
    local stored = call('HGETALL', self.key)
    for index = 1, #stored, 2 do
      local field, mark = stored[index], stored[index + 1]
      if #field == MARK_FIELD_SIZE and #mark == MARK_SIZE and self.marks[field] == nil then
        self.marks[field] = parse_mark(mark)
      end
    end
    self.has_all_marks = true
  end
  return self.marks
end

function Credits:save(expiry)
  local set, removed = { 'HSET', self.key }, {}
  local function put(field, value)
    if value then
      set[#set + 1], set[#set + 2] = field, value
    else
      removed[#removed + 1] = field
    end
  end
  if self.changed then
    local parts = {}
    for index, grant in ipairs(self.grants) do
      parts[index] = encode(GRANT, grant.expires, grant.amount)
    end
    put('grants', table.concat(parts))
    if self.debt or self.was_kept then
      put('debt', self.debt and encode(NUMBER, self.debt))
    end
    if self.version then
      put('version', encode(NUMBER, self.version))
    end
  end
  for field in pairs(self.changed_marks) do
    local mark = self.marks[field]
    put(field, mark and encode(MARK, mark.slip, mark.time, mark.counted, mark.credits, mark.overage, mark.expires,
      mark.late_counted, mark.late_units, mark.late_credits, mark.late_overage, mark.is_closed and 1 or 0))
  end
  if #set > 2 then
    call(unpack(set))
  end
  for _, field in ipairs(removed) do
    call('HDEL', self.key, field)
  end
  if self.debt and self.changed and not self.was_kept then
    call('PERSIST', self.key)
  elseif not self.debt and self.life then
    call('EXPIRE', self.key, expiry(self.life))
  end
end

return Credits
