-- Deletes one key, or shortens its life, if it still meets the selection's conditions.
--
-- KEYS[1]  the key
-- ARGV[1]  its new life in milliseconds, or 0 to delete it
-- ARGV[2]  its type, in lower case
-- ARGV[3]  'key' if it must have no TTL, or 'field NAME' if a hash must also have that field without one
-- ARGV[4]  the bytes that it must exceed
-- ARGV[5]  the seconds for which it must have been idle, and with that:
-- ARGV[6]  the greatest idle time that can be believed
-- ARGV[7]  the replication stream of the primary that has vouched for its idle times
--
-- A condition that is '' or absent does not apply. The replies are those of `Outcome` in writer.py.
-- No command here is refused over maxmemory.

local key = KEYS[1]
local life, kind, no_ttl, larger_than, idle_for, longest_idle, stream = unpack(ARGV)
local UNFIT, ALREADY_SO = -1, 0
local SHARED = 2147483647 -- A small integer that keys share has no idle time of its own.

local function is_idle()
  local idle = redis.call('OBJECT', 'IDLETIME', key)
  return idle >= tonumber(idle_for)
    and idle <= tonumber(longest_idle)
    and redis.call('OBJECT', 'REFCOUNT', key) ~= SHARED
    and string.find(redis.call('INFO', 'replication'), 'master_replid:' .. stream, 1, true)
end

local function outlasts_its_fields()
  return redis.call('TYPE', key).ok ~= 'hash'
    or redis.call('HPTTL', key, 'FIELDS', 1, string.sub(no_ttl, #'field ' + 1))[1] == -1
end

local ttl = redis.call('PTTL', key)
if ttl == -2 or (life ~= '0' and ttl >= 0 and ttl <= tonumber(life)) then
  return ALREADY_SO
end
if no_ttl ~= '' and ttl >= 0 then
  return UNFIT
end
if kind ~= '' and string.lower(redis.call('TYPE', key).ok) ~= kind then
  return UNFIT
end
if idle_for and not is_idle() then
  return UNFIT
end
if larger_than ~= '' and redis.call('MEMORY', 'USAGE', key) <= tonumber(larger_than) then
  return UNFIT
end
if no_ttl ~= '' and no_ttl ~= 'key' and not outlasts_its_fields() then
  return UNFIT
end
if life == '0' then
  return redis.call('UNLINK', key)
end
return redis.call('PEXPIRE', key, life)
