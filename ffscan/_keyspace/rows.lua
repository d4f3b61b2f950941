-- What goes before each script that rows.py sends. No command here is refused over maxmemory.

local call = redis.call
local ALONE = -9

-- The reply of `handle` for each row of ARGV, which has `width` words after `options` others.
-- Among many rows, one that fails is answered with ALONE. It comes again in a call of its own,
-- which the server can redirect or refuse in its usual words.
local function each_row(options, width, handle)
  if #KEYS > 0 and #ARGV == options + width then
    return { handle(unpack(ARGV, options + 1)) }
  end
  local replies, count = {}, 0
  local pcall, unpack, words = pcall, unpack, ARGV -- Locals are quicker to reach.
  for at = options + 1, #words, width do
    local ok, reply = pcall(handle, unpack(words, at, at + width - 1))
    count = count + 1
    replies[count] = ok and reply or ALONE
  end
  return replies
end

local function now_ms()
  local time = call('TIME')
  return time[1] * 1000 + math.floor(time[2] / 1000)
end

-- When a key with this PTTL expires, in milliseconds since 1970, or 0 if it never does.
local function expiry_of(key, ttl)
  if ttl < 0 then
    return 0
  elseif redis.REDIS_VERSION_NUM then
    return call('PEXPIRETIME', key)
  end
  while true do -- Redis 6.2 has no such command, and its clock runs on during a script.
    local now, left = now_ms(), call('PTTL', key)
    if now == now_ms() then
      return now + left
    end
  end
end

-- A key's bytes, as sizes.py measures them. They are exact unless it has more items than these.
local function measured(key)
  return call('MEMORY', 'USAGE', key, 'SAMPLES', '40000')
end

-- A key's bytes, for a dump. An estimate from five items can be far off, but it does show when
-- there may be too many items to count them all, or too few bytes for there to be more than five.
local function size_of(key, limit)
  local estimate = call('MEMORY', 'USAGE', key)
  if estimate <= 128 then
    return estimate
  elseif estimate > limit then
    return measured(key)
  end
  return call('MEMORY', 'USAGE', key, 'SAMPLES', '0')
end

