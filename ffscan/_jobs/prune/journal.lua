-- Moves members from their indexes into a journal, or puts them back.
--
-- ARGV[1]  'remove' or 'put back'
--
-- Then comes a row for each entry:
--   its index
--   its journal or, to put members back and leave the entry there, the index again
--   its id
--   '1' if the members' keys are within this script's reach
--   the entry, as in entry.py
--
-- A removal answers with the entry that it has written, or with a `Miss` of journal.py. A put-back
-- answers with how many entries it has deleted.

local GONE, NOTHING = 0, 1
local READ = { set = 'SMISMEMBER', zset = 'ZMSCORE', hash = 'HMGET' }
local REMOVE = { set = 'SREM', zset = 'ZREM', hash = 'HDEL' }

-- Answers 0, and changes nothing, if the member is there.
local function add(entry, at)
  if entry.type == 'set' then
    return call('SADD', entry.index, entry.members[at])
  elseif entry.type == 'zset' then
    return call('ZADD', entry.index, 'NX', entry.values[at], entry.members[at])
  end
  return call('HSETNX', entry.index, entry.members[at], entry.values[at])
end

-- Over maxmemory, a script may add only after it has begun to write. No member is named `id`.
local function begin_writing(entry, id)
  call(REMOVE[entry.type], entry.index, id)
end

local function keys_of(entry)
  local template = entry.template
  if #template == 0 then
    return entry.keys
  elseif #template == 2 and template[1] == '' and template[2] == '' then
    return entry.members
  end
  local keys = {}
  for at, member in ipairs(entry.members) do
    keys[at] = table.concat(template, member)
  end
  return keys
end

-- The places of the members whose keys can be seen to exist.
local function live_places(entry)
  local keys, live = keys_of(entry), {}
  if redis.pcall('EXISTS', unpack(keys)) ~= 0 then
    for at, key in ipairs(keys) do
      live[at] = redis.pcall('EXISTS', key) == 1
    end
  end
  return live
end

local function field_expiries(index, fields)
  local expiries = redis.pcall('HPEXPIRETIME', index, 'FIELDS', #fields, unpack(fields))
  if expiries.err and string.find(expiries.err, 'Unknown') then
    return {} -- This server's fields do not expire.
  elseif expiries.err then
    error(expiries)
  end
  for at, expiry in ipairs(expiries) do
    expiries[at] = math.max(expiry, 0)
  end
  return expiries
end

-- Keep the members that are in the index and not live, and note their scores or values.
local function narrow(entry, live)
  local found = call(READ[entry.type], entry.index, unpack(entry.members))
  local members, keys, count = entry.members, entry.keys, 0
  for at = 1, #members do
    local value = found[at]
    if value and value ~= 0 and not live[at] then
      count = count + 1
      if count < at then
        members[count], keys[count], found[count] = members[at], keys[at], value
      end
    end
  end
  for at = #members, count + 1, -1 do
    members[at], keys[at], found[at] = nil, nil, nil
  end
  entry.values = entry.type == 'set' and {} or found
end

local function remove(index, journal, id, is_within_reach, packed)
  local written = call('HGET', journal, id)
  if written then
    return written -- The reply to an earlier call was lost.
  end
  local entry = cmsgpack.unpack(packed)
  if call('TYPE', index).ok ~= entry.type then
    return GONE
  end
  narrow(entry, is_within_reach == '1' and live_places(entry) or {})
  if #entry.members == 0 then
    return NOTHING
  end
  entry.expiry_ms = expiry_of(index, call('PTTL', index))
  entry.field_expiries_ms = entry.type == 'hash' and field_expiries(index, entry.members) or {}
  written = cmsgpack.pack(entry)
  -- These three change nothing. A user who could not undo the removal is turned away by them.
  begin_writing(entry, id)
  add(entry, 1)
  call('HDEL', journal, id)
  call('HSET', journal, id, written)
  call(REMOVE[entry.type], index, unpack(entry.members))
  return written
end

local function whole(number)
  return string.format('%.0f', math.min(number, 2 ^ 63 - 1024))
end

local function put_back(index, journal, id, _, packed)
  local entry, found, now = cmsgpack.unpack(packed), call('TYPE', index).ok, now_ms()
  local function is_ahead(expiry)
    return expiry == 0 or expiry > now
  end
  if found == entry.type or (found == 'none' and is_ahead(entry.expiry_ms)) then
    begin_writing(entry, id)
    for at, member in ipairs(entry.members) do
      local expiry = entry.field_expiries_ms[at] or 0
      if is_ahead(expiry) and add(entry, at) == 1 and expiry ~= 0 then
        call('HPEXPIREAT', index, whole(expiry), 'FIELDS', 1, member)
      end
    end
    if found == 'none' and entry.expiry_ms ~= 0 then
      call('PEXPIREAT', index, whole(entry.expiry_ms))
    end
  end
  return journal == index and 0 or call('HDEL', journal, id)
end

return each_row(1, 5, ARGV[1] == 'remove' and remove or put_back)
