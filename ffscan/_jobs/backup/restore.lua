-- Puts saved keys back.
--
-- ARGV[1]  '1' to overwrite keys that are different now
-- ARGV[2]  '1' to write nothing, and answer what would be done
--
-- Then comes a row for each key: its name, and its record's kind and body. In a dry run,
-- the body has the payload's length and SHA-1 in place of the payload.
-- The replies are those of `Fate` in restore.py, or the dump of a key that may differ from the
-- saved one in nothing but the order of its items.

local replace, dry_run = ARGV[1] == '1', ARGV[2] == '1'
local RESTORED, SAME, NEWER, EXPIRED, UNREADABLE = 1, 0, -1, -2, -3
local GIVEN_TTL = '2'
local UNORDERED = { [2] = true, [4] = true } -- The first byte of a large set's or hash's dump.
local now = now_ms()

local function whole(number)
  return number == 0 and '0' or string.format('%.0f', math.min(number, 2 ^ 63 - 1024))
end

local function restore(key, expiry, payload)
  if dry_run then
    return RESTORED
  end
  local reply = redis.pcall('RESTORE', key, whole(expiry), payload, 'ABSTTL', 'REPLACE')
  if not reply.err then
    return RESTORED
  elseif string.find(reply.err, 'payload version') or string.find(reply.err, 'Bad data') then
    return UNREADABLE
  end
  -- This raises the refusal in the server's usual words, which Redis 6.2 has not put in `reply`.
  call('RESTORE', key, whole(expiry), payload, 'ABSTTL', 'REPLACE')
  return RESTORED
end

local function set_expiry(key, expiry)
  if not dry_run and expiry == 0 then
    call('PERSIST', key)
  elseif not dry_run then
    call('PEXPIREAT', key, whole(expiry))
  end
  return RESTORED
end

return each_row(2, 3, function(key, kind, body)
  local size, expiry = struct.unpack('>dd', body)
  if expiry ~= 0 and expiry <= now then
    return EXPIRED
  end
  local payload, ttl = string.sub(body, 17), call('PTTL', key)
  if ttl == -2 then
    return restore(key, expiry, payload)
  end
  local limit = math.max(4 * size, 1e7) -- A key that has grown beyond this is not worth a dump.
  local present = size_of(key, limit) <= limit and call('DUMP', key) or ''
  local is_same = payload == (dry_run and #present .. ' ' .. redis.sha1hex(present) or present)
  local ends = expiry_of(key, ttl)
  -- An expire only shortens lives. A longer one is the application's doing.
  local was_shortened = kind == GIVEN_TTL and ends ~= 0 and (expiry == 0 or ends < expiry)
  if is_same and ends == expiry then
    return SAME
  elseif is_same and (replace or was_shortened) then
    return set_expiry(key, expiry)
  elseif replace then
    return restore(key, expiry, payload)
  end
  local length = dry_run and tonumber(string.match(payload, '%d+')) or #payload
  return not is_same and #present == length and UNORDERED[string.byte(present)] and present or NEWER
end)
