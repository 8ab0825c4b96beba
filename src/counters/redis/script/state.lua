-- What a batch has read from Redis and changed so far: counters, leases, holds, bans, credits and claims. Each is read
-- when a request first needs it. A key that holds something else is noted in `state.unreadable`, and opens as nil.
local decode, encode = struct.unpack, struct.pack
local BAN, BAN_SIZE, CLAIM, CLAIM_SIZE = '>I6', 6, '>I6I6I6', 18
-- No record starts with a number of 2^45 or more, and any text does.
local FIRST_BYTE_OF_TEXT = 32
-- Follows the record of a counter that has holds though its rule takes none, so that plain batches notice them.
local HOLDS_FLAG = 'H'
local LONGEST_LIFETIME = 3600000
-- Then come the counter's leases, if it has any.
local LEASES_FLAG, LEASE_SIZE = 'L', 31

return function(batch)
  local now, keys, records, changed, irregular = batch.now, batch.keys, batch.records, batch.changed, batch.irregular
  local unreadable, all_holds, all_credits, bans, claims, tiers_of_flagged = {}, {}, {}, {}, {}, {}
  local lost, stored_leases, all_leases = {}, {}, {}
  local state = { unreadable = unreadable }
  local Holds, Credits, Leases

  for key, suffix in pairs(irregular) do
    local at = suffix:sub(1, 1) == HOLDS_FLAG and 2 or 1
    if suffix:sub(at, at) == LEASES_FLAG and #suffix > at and (#suffix - at) % LEASE_SIZE == 0 then
      stored_leases[key], irregular[key] = suffix:sub(at), at == 2 and HOLDS_FLAG or nil
    else
      unreadable[key] = suffix ~= HOLDS_FLAG or nil
    end
  end

  local function open(opened, key, read, field)
    if not opened[key] and not unreadable[key] then
      local is_readable, value = pcall(read, key, now, field)
      opened[key], unreadable[key] = is_readable and value or nil, not is_readable or nil
    end
    return opened[key]
  end

  -- The counter's usage under `tier`.
  function state.used(index, tier)
    local record = changed[index] or records[index]
    if record:byte() >= FIRST_BYTE_OF_TEXT or unreadable[keys[index]] then
      unreadable[keys[index]] = true
      return nil
    end
    local used, moved, life, rewound = tier.charge(record, 0, now, tier.first, tier.second, tier.third)
    if rewound then
      changed[index], batch.lives[index] = moved, life
    end
    return used
  end

  function state.add(index, tier, cost, time)
    local record = changed[index] or records[index]
    changed[index], batch.lives[index] =
      select(2, tier.charge(record, cost, time or now, tier.first, tier.second, tier.third))
  end

  -- False if the counter has none, and none `is_wanted`. Under a short limit, those that have lapsed are charged.
  function state.leases(index, tier, is_wanted)
    local stored = stored_leases[keys[index]]
    if not all_leases[index] and (stored or is_wanted) and records[index]:byte() < FIRST_BYTE_OF_TEXT then
      Leases = Leases or require('leases')
      all_leases[index] = Leases.open(stored or '', tier, now, function(amount, time)
        if not tier.is_lasting then
          state.add(index, tier, amount, time)
          -- Nothing else has changed it yet, so the gateway can be told that it was found like this.
          records[index] = changed[index]
        end
      end)
    end
    return all_leases[index] or false
  end

  -- The counter must last until its leases have lapsed, and for as long as they would count then.
  function state.append_leases()
    for index, leases in pairs(all_leases) do
      if (leases.changed or changed[index]) and not unreadable[keys[index]] and not lost[index] then
        local record, tier, stored, ends = changed[index] or records[index], leases.tier, leases:stored(now)
        local life = select(3, tier.charge(record, leases.live, now, tier.first, tier.second, tier.third))
        changed[index], batch.lives[index] = record .. stored, math.max(batch.lives[index] or 0, life + ends - now)
      end
    end
  end

  -- Returns when a log's last usage then expires, if the gateway can't tell that from the summary, and else 0.
  function state.take_back(index, tier, amount)
    if not tier.is_log then
      state.add(index, tier, -amount)
      return 0
    end
    local wait
    changed[index], batch.lives[index], wait =
      batch.log.take_back(keys[index], changed[index] or records[index], amount, now)
    return wait
  end

  function state.record(index)
    return changed[index] or records[index]
  end

  function state.is_missing(index)
    return batch.missing[index] and not unreadable[keys[index]]
  end

  -- `stored` is a record, or the entries of a log.
  function state.replace(index, tier, stored, least_life)
    local record = tier.is_log and batch.log.read(keys[index], now, tier.first, stored) or stored
    changed[index], batch.missing[index], lost[index] = record, nil, nil
    batch.lives[index] = math.max(least_life, (select(3, tier.charge(record, 0, now, tier.first, tier.second,
      tier.third))))
  end

  -- Takes an index among the keys that are not counters, or 0.
  function state.exists(index)
    return index > 0 and redis.call('EXISTS', keys[batch.counters + index]) == 1
  end

  function state.claim(index)
    if not claims[index] and records[index] and #records[index] == CLAIM_SIZE then
      local token, credits, overage = decode(CLAIM, records[index])
      claims[index] = { token = token, credits = credits, overage = overage }
    end
    return claims[index]
  end

  function state.make_claim(index, claim)
    claims[index] = claim
  end

  -- False if the counter can have none. A call declares the key only for an update that expects holds. For others it
  -- follows from the name of a counter that is flagged.
  function state.holds(update)
    local counter, tier = update.counter, update.tier
    -- A copy that has been evicted has taken its flag with it, and only an alignment may bring either back.
    local is_lost = update.is_copy and tier.is_lasting and batch.missing[counter]
    lost[counter] = is_lost
    if irregular[keys[counter]] == HOLDS_FLAG or is_lost or update.held > 0 and not tier.has_holds then
      tiers_of_flagged[counter] = tier
    end
    local key = update.holds_key > 0 and keys[update.holds_key]
      or tiers_of_flagged[counter] and keys[counter] .. ':holds'
    if not key then
      return false
    end
    Holds = Holds or require('holds')
    return open(all_holds, key, Holds.open)
  end

  -- Flags the counters that have holds which their rules do not expect, and unflags those that have none left.
  function state.flag_holds()
    for index, tier in pairs(tiers_of_flagged) do
      local holds = not unreadable[keys[index]] and all_holds[keys[index] .. ':holds']
      if holds and (holds.total > 0 or irregular[keys[index]]) and not lost[index] then
        local record = changed[index] or records[index]
        local life = batch.lives[index]
          or select(3, tier.charge(record, 0, now, tier.first, tier.second, tier.third))
        changed[index] = holds.total > 0 and record .. HOLDS_FLAG or record
        batch.lives[index] = math.max(life, holds.total > 0 and LONGEST_LIFETIME or 0)
      end
    end
  end

  -- An update with a stamp declares the key. Others are under a short limit that is not known to have had a grant, and
  -- should not pay for it while they fit. It has the counter's hash tag, so it is on the same server.
  function state.credits(update)
    Credits = Credits or require('credits')
    if update.field then
      return open(all_credits, keys[update.credits_key], Credits.open, update.field)
    end
    local key = keys[update.counter]:sub(1, -update.tier.kind_length - 1) .. 'credits'
    return open(all_credits, key, Credits.open_or_none)
  end

  -- A ban never has longer to run than the rule says, since the rule may have been edited.
  function state.ban(index, tier)
    local record = records[index]
    if record and #record ~= BAN_SIZE then
      unreadable[keys[index]] = true
      return nil
    end
    local ban = bans[index] or { ends = record and decode(BAN, record) or 0 }
    if ban.ends > now + tier.ban then
      ban.ends, ban.changed = now + tier.ban, true
    end
    bans[index] = ban
    return ban
  end

  -- batch.lua writes the counters.
  function state.write_other_keys()
    for _, credits in pairs(all_credits) do
      credits:save(batch.expiry)
    end
    for index, claim in pairs(claims) do
      if claim.life then
        local value = encode(CLAIM, claim.token, claim.credits, claim.overage)
        redis.call('SETEX', keys[index], batch.expiry(claim.life), value)
      end
    end
    for index, ban in pairs(bans) do
      if ban.changed then
        redis.call('SETEX', keys[index], batch.expiry(ban.ends - now), encode(BAN, ban.ends))
      end
    end
    for _, holds in pairs(all_holds) do
      holds:save(now, batch.expiry)
    end
  end

  return state
end
