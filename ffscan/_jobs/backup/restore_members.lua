-- Puts pruned members back into their indexes. Its options and rows are those of restore.lua.
-- members.py packs the bodies. The reply for a row has a `Fate` for each of its members.

local replace, dry_run = ARGV[1] == '1', ARGV[2] == '1'
local RESTORED, SAME, NEWER, EXPIRED, UNREADABLE, OTHER_TYPE = 1, 0, -1, -2, -3, -4
local TYPES = { [0] = 'set', 'zset', 'hash' }
local now = now_ms()

local function has_passed(expiry)
  return expiry ~= 0 and expiry <= now
end

-- Whether the index has this member, and whether with this score or value.
local function look(type, index, member, value)
  if type == 'set' then
    return call('SISMEMBER', index, member) == 1, true
  elseif type == 'zset' then
    local score = call('ZSCORE', index, member)
    return score, score and tonumber(score) == tonumber(value)
  end
  local present = call('HGET', index, member)
  return present, present == value
end

local function add(type, index, member, value, ends)
  if type == 'set' then
    call('SADD', index, member)
  elseif type == 'zset' then
    call('ZADD', index, value, member)
  else
    call('HSET', index, member, value)
  end
  if ends ~= 0 then
    call('HPEXPIREAT', index, string.format('%.0f', ends), 'FIELDS', 1, member)
  end
end

local function lacks_field_ttls(index, field)
  local problem = redis.pcall('HPTTL', index, 'FIELDS', 1, field).err
  return problem and string.find(problem, 'Unknown')
end

local function restore(type, index, member, value, ends)
  local is_there, is_same = look(type, index, member, value)
  if is_there and is_same then
    return SAME
  elseif has_passed(ends) then
    return EXPIRED
  elseif is_there and not replace then
    return NEWER
  elseif ends ~= 0 and lacks_field_ttls(index, member) then
    return UNREADABLE
  elseif not dry_run then
    add(type, index, member, value, ends)
  end
  return RESTORED
end

return each_row(2, 3, function(index, _, body)
  local _, expiry, code, at = struct.unpack('>ddB', body)
  local type, present = TYPES[code], call('TYPE', index).ok
  local is_gone, fate_of_all = present == 'none', nil
  if is_gone and has_passed(expiry) then
    fate_of_all = EXPIRED
  elseif not is_gone and present ~= type then
    fate_of_all = OTHER_TYPE -- Even with `replace`: a few members are no copy of a key.
  end
  local fates = {}
  while at <= #body do
    local length, value_length, ends, start = struct.unpack('>I4I4d', body, at)
    at = start + length + value_length
    local member, value = body:sub(start, start + length - 1), body:sub(start + length, at - 1)
    fates[#fates + 1] = fate_of_all or restore(type, index, member, value, ends)
  end
  -- An index that was still there keeps the expiry that it has.
  if is_gone and expiry > now and not dry_run then
    call('PEXPIREAT', index, string.format('%.0f', math.min(expiry, 2 ^ 63 - 1024)))
  end
  return fates
end)
