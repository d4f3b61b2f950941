-- Deletes keys, or shortens their lives, if they still meet the selection's conditions. For a
-- backup, it first dumps them in one call, and changes them in another if they are still the same.
--
-- ARGV[1]  their type, in lower case
-- ARGV[2]  the bytes that they must exceed
-- ARGV[3]  the seconds for which they must have been idle, and with that:
-- ARGV[4]  the greatest idle time that can be believed
-- ARGV[5]  the replication stream of the primary that has vouched for the idle times
-- ARGV[6]  with a backup, the bytes of the largest key to dump
-- ARGV[7]  to dump the keys and change none, the bytes that this call may dump
-- ARGV[8]  the life, and
-- ARGV[9]  the condition on TTLs, for rows that end before their own
-- ARGV[10] how many words a row has
--
-- Then comes a row for each key, with the first so many of these:
--   its name
--   its new life in milliseconds, or 0 to delete it
--   'key' if it must have no TTL, or 'field NAME' if a hash must also have that field without one
--   the SHA-1 of its saved expiry and value or, when dumping, 'first' if it is exempt from ARGV[7]
--
-- What is '' does not apply. The replies are those of `Outcome` in writer.py and `Reply` in
-- saving.py. A dump is a record's body, inside a list if dumping has counted as a use of the key.

local kind, stream = ARGV[1], ARGV[5]
local larger_than, idle_for, longest_idle = tonumber(ARGV[2]), tonumber(ARGV[3]), tonumber(ARGV[4])
local max_size, room = tonumber(ARGV[6]), tonumber(ARGV[7])
local usual_life, usual_no_ttl, width = ARGV[8], ARGV[9], tonumber(ARGV[10])
local ALREADY_SO, UNFIT, DIFFERENT, TOO_LARGE, LATER = 0, -1, -2, -3, -4
local SHARED = 2147483647 -- A small integer that keys share has no idle time of its own.

local is_vouched_for = idle_for
  and string.find(call('INFO', 'replication'), 'master_replid:' .. stream, 1, true)

-- From Redis 7.0 on, PEXPIRE can compare the TTLs itself, which is enough if nothing else is asked.
local can_leave_to_server = redis.REDIS_VERSION_NUM
  and kind == ''
  and not (larger_than or idle_for or max_size)

local function is_idle(key)
  local idle = call('OBJECT', 'IDLETIME', key)
  return is_vouched_for
    and idle >= idle_for
    and idle <= longest_idle
    and call('OBJECT', 'REFCOUNT', key) ~= SHARED
end

local function outlasts_its_fields(key, no_ttl)
  return call('TYPE', key).ok ~= 'hash'
    or call('HPTTL', key, 'FIELDS', 1, string.sub(no_ttl, #'field ' + 1))[1] == -1
end

local function dump(key, ttl, is_first)
  local size = size_of(key, max_size)
  room = room - size
  if size > max_size then
    return TOO_LARGE
  elseif room < 0 and not is_first then
    return LATER
  end
  local body = struct.pack('>dd', size, expiry_of(key, ttl)) .. call('DUMP', key)
  return idle_for and not is_idle(key) and { body } or body
end

local function is_as_saved(key, ttl, saved)
  return size_of(key, max_size) <= max_size
    and redis.sha1hex(struct.pack('>d', expiry_of(key, ttl)) .. call('DUMP', key)) == saved
end

return each_row(10, width, function(key, life, no_ttl, saved)
  life, no_ttl = life or usual_life, no_ttl or usual_no_ttl
  if room and room < 0 then
    return LATER
  elseif can_leave_to_server and life ~= '0' and no_ttl == '' then
    return call('PEXPIRE', key, life, 'LT')
  end
  local ttl = call('PTTL', key)
  if ttl == -2 or (life ~= '0' and ttl >= 0 and ttl <= tonumber(life)) then
    return ALREADY_SO
  end
  if
    (no_ttl ~= '' and ttl >= 0)
    or (kind ~= '' and string.lower(call('TYPE', key).ok) ~= kind)
    or (idle_for and not is_idle(key))
    or (larger_than and measured(key) <= larger_than)
    or (no_ttl ~= '' and no_ttl ~= 'key' and not outlasts_its_fields(key, no_ttl))
  then
    return UNFIT
  end
  if room then
    return dump(key, ttl, saved == 'first')
  elseif max_size and not is_as_saved(key, ttl, saved) then
    return DIFFERENT
  elseif life == '0' then
    return call('UNLINK', key)
  end
  return call('PEXPIRE', key, life)
end)
