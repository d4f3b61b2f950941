-- Every step of the lease protocol for one sorted set. docs/leases.md gives the stored format.
--
-- KEYS  the sorted set, and then its claims, checks, stuck and dead keys
-- ARGV  the step, milliseconds per unit of score, the lease in milliseconds, max_attempts,
--       a count of ranges, the two ends of each range of scores that is held for its unit
--       (ascending, ends included), and then the step's own arguments
--
-- The reply is the step's own result, followed by how the set stands: see `standing`.
--
-- A claim moves the member's score to the end of the lease, which parks it, and records that score.
-- Any other score later, or none, means that a producer has filed it again or cancelled it. The
-- record then still keeps others away while the lease lasts, but the score is left alone.
--
-- All reads come before all writes, and removals come last. In a slot that is migrating, a key
-- that has just become empty counts as moved, and touching it again would stop the script halfway.

local SET, CLAIMS, CHECKS, STUCK, DEAD = unpack(KEYS)
local NOBODY = '-'
local PAGE = 1000
local STUCK_SHOWN = 20
local LAPSED = 'its lease ended while its handler ran: the process died, paused or was cut off'

local taken = 0
local function argument()
  taken = taken + 1
  return ARGV[taken]
end

local step = argument()
local unit_ms = tonumber(argument())
local lease_ms = tonumber(argument())
local max_attempts = tonumber(argument())
local held_ranges = {}
for i = 1, tonumber(argument()) do
  held_ranges[i] = {argument(), argument()}
end
local clock = redis.call('TIME')
local now_ms = clock[1] * 1000 + math.floor(clock[2] / 1000)

-- Lua's own conversion keeps only 14 digits.
local function exact(number)
  return string.format('%.17g', number)
end

-- The odd fraction keeps a parked score apart from any that a producer is likely to choose.
local function time_and_score(ms)
  return exact(ms), exact((ms + 0.3715) / unit_ms)
end

local lease_end, lease_score = time_and_score(now_ms + lease_ms)

-- Calls a command for any number of words, in pieces that fit Lua's stack.
local function call_for_all(command, key, words)
  local replies = {}
  for first = 1, #words, 2 * PAGE do
    local reply = redis.call(command, key, unpack(words, first, math.min(first + 2 * PAGE - 1, #words)))
    if type(reply) == 'table' then
      for i = 1, #reply do
        replies[first + i - 1] = reply[i]
      end
    end
  end
  return replies
end

local put = {claims = {}, checks = {}, stuck = {}, dead = {}, set = {}}
local drop = {claims = {}, stuck = {}, dead = {}, set = {}}

local function add(list, first, second)
  local size = #list
  list[size + 1] = first
  list[size + 2] = second
end

local function parse(text)
  if not text then
    return nil
  end
  local owner, attempts, due, parked, ends, why = text:match('^(%S+) (%d+) (%S+) (%S+) (%d+) (.*)$')
  if not owner then
    error(CLAIMS .. ' holds a field that ffscan did not write; delete that field')
  end
  return {owner = owner, attempts = tonumber(attempts), due = due, parked = parked, ends = ends, error = why}
end

local function is_leased(record)
  return record.owner ~= NOBODY and now_ms < tonumber(record.ends)
end

local function is_parked(record, score)
  return score and (score == record.parked or tonumber(score) == tonumber(record.parked))
end

local function save(member, record)
  local fields = {record.owner, record.attempts, record.due, record.parked, record.ends, record.error}
  add(put.claims, member, table.concat(fields, ' '))
  add(put.checks, record.ends, member)
end

local function park(member, record, ends, score)
  record.ends = ends
  record.parked = score
  add(put.set, score, member)
  save(member, record)
end

local function erase(member, record)
  add(drop.claims, member)
  if record.error ~= '' then
    add(drop.stuck, member)
  end
end

local function bury(member, record, why)
  add(put.dead, member, record.attempts .. ' ' .. why)
  add(drop.set, member)
  erase(member, record)
end

-- The ranges of scores up to `cutoff` that are not held, as ZRANGEBYSCORE takes them.
local function due_ranges(cutoff)
  local ranges, from = {}, '-inf'
  for _, held in ipairs(held_ranges) do
    if tonumber(held[1]) > cutoff then
      break
    end
    add(ranges, {from, '(' .. held[1]})
    from = '(' .. held[2]
  end
  add(ranges, {from, exact(cutoff)})
  return ranges
end

local steps = {}
local cutoff_ms = now_ms

-- Erases the records of members that were removed or filed again while nobody held them.
function steps.look()
  local members = redis.call('ZRANGEBYSCORE', CHECKS, '-inf', exact(now_ms), 'LIMIT', 0, PAGE)
  local timed = #members
  for _, member in ipairs(redis.call('ZRANGE', STUCK, 0, STUCK_SHOWN - 1)) do
    add(members, member)
  end
  local records = call_for_all('HMGET', CLAIMS, members)
  local scores = call_for_all('ZMSCORE', SET, members)
  for i, member in ipairs(members) do
    local record = parse(records[i])
    if not record then
      add(drop.claims, member)
      add(drop.stuck, member)
    elseif not is_leased(record) and not is_parked(record, scores[i]) then
      erase(member, record)
    elseif i <= timed then
      add(put.checks, lease_end, member) -- It waits for a claim, and must not block the next page.
    end
  end
  return timed == PAGE and 1 or 0
end

-- Arguments: a token, the most members to take, and the time by which they must have been due.
-- Returns the members that it buried, each with the reason, and then the member, first score and
-- attempt of each claim.
function steps.claim()
  local token, room = argument(), tonumber(argument())
  cutoff_ms = math.min(tonumber(argument()), now_ms)
  local result = {{}}
  local any_dead = redis.call('HLEN', DEAD) > 0

  local function take(member, score, record)
    if record and is_leased(record) then
      return
    elseif record and not is_parked(record, score) then
      add(drop.stuck, member)
      record = nil
    elseif record and record.attempts >= max_attempts then
      local why = record.owner == NOBODY and record.error or LAPSED
      bury(member, record, why)
      add(result[1], {member, why})
      room = room - 1
      return
    end
    record = record or {attempts = 0, due = score, error = ''}
    record.owner = token
    record.attempts = record.attempts + 1
    park(member, record, lease_end, lease_score)
    if any_dead then
      add(drop.dead, member)
    end
    add(result, member)
    add(result, record.due, record.attempts)
    room = room - 1
  end

  for _, range in ipairs(due_ranges(cutoff_ms / unit_ms)) do
    local offset, size = 0, room
    while room > 0 do
      local rows = redis.call('ZRANGEBYSCORE', SET, range[1], range[2], 'WITHSCORES', 'LIMIT', offset, size)
      local members = {}
      for i = 1, #rows / 2 do
        members[i] = rows[2 * i - 1]
      end
      local records = call_for_all('HMGET', CLAIMS, members)
      for i, member in ipairs(members) do
        if room > 0 then
          take(member, rows[2 * i], parse(records[i]))
        end
      end
      if #members < size then
        break
      end
      offset, size = offset + size, math.min(2 * size, PAGE)
    end
  end
  return result
end

-- Gives a claim back, and its attempt too.
local function release(member, record, delay_ms)
  record.owner = NOBODY
  record.attempts = record.attempts - 1
  if record.attempts == 0 and delay_ms == 0 then
    add(put.set, record.due, member)
    erase(member, record)
  else
    park(member, record, time_and_score(now_ms + delay_ms))
  end
end

local NOT_OWNER, APPLIED, BURIED = 0, 1, 2

local function change(member, record, score, verb, detail)
  local parked = is_parked(record, score)
  if verb == 'renew' and parked then
    park(member, record, lease_end, lease_score)
  elseif verb == 'renew' then
    record.ends = lease_end
    save(member, record)
  elseif not parked then
    erase(member, record)
  elseif verb == 'done' then
    add(drop.set, member)
    erase(member, record)
  elseif verb == 'at' or verb == 'after' then
    add(put.set, exact(((verb == 'after' and now_ms or 0) + detail) / unit_ms), member)
    erase(member, record)
  elseif verb == 'release' then
    release(member, record, tonumber(detail))
  else
    local delay_ms, why = detail:match('^(%d+) (.*)$')
    if record.attempts >= max_attempts then
      bury(member, record, why)
      return BURIED
    end
    record.owner = NOBODY
    record.error = why
    park(member, record, time_and_score(now_ms + delay_ms))
    add(put.stuck, record.due, member)
  end
  return APPLIED
end

-- Arguments, for each claim: the member, its token, a verb and a detail. The verbs are `renew`,
-- `done`, `release` with a delay in milliseconds, `fail` with a delay, a space and the error, and
-- `at` or `after`, which file the member afresh for a time or after a delay, in milliseconds.
function steps.update()
  local members, result = {}, {}
  for i = 1, (#ARGV - taken) / 4 do
    members[i] = ARGV[taken + 4 * i - 3]
  end
  local records = call_for_all('HMGET', CLAIMS, members)
  local scores = call_for_all('ZMSCORE', SET, members)
  for i, member in ipairs(members) do
    local at = taken + 4 * i
    local record = parse(records[i])
    result[i] = NOT_OWNER
    if record and record.owner == ARGV[at - 2] then
      result[i] = change(member, record, scores[i], ARGV[at - 1], ARGV[at])
    end
  end
  return result
end

-- Releases whatever a claim took whose reply never came. Arguments: its token, and a time before it.
function steps.abandon()
  local token, since_ms = argument(), argument()
  local members = redis.call('ZRANGEBYSCORE', CHECKS, since_ms, lease_end)
  local records = call_for_all('HMGET', CLAIMS, members)
  local scores = call_for_all('ZMSCORE', SET, members)
  for i, member in ipairs(members) do
    local record = parse(records[i])
    if record and record.owner == token then
      change(member, record, scores[i], 'release', 0)
    end
  end
  return 0
end

-- Drops a cancelled member's record, unless its handler still runs, and its dead letter.
function steps.forget()
  local member = argument()
  local record = parse(redis.call('HGET', CLAIMS, member))
  if record and not is_leased(record) and not is_parked(record, redis.call('ZSCORE', SET, member)) then
    erase(member, record)
  end
  add(drop.dead, member)
  return redis.call('HEXISTS', DEAD, member)
end

-- Files a dead letter as due now. A deadline that it has been given meanwhile is kept.
function steps.revive()
  local member = argument()
  local found = redis.call('HEXISTS', DEAD, member)
  if found == 1 and not redis.call('ZSCORE', SET, member) then
    add(put.set, exact(now_ms / unit_ms), member)
  end
  add(drop.dead, member)
  return found
end

local function first_score(from, to)
  return redis.call('ZRANGEBYSCORE', SET, from, to, 'WITHSCORES', 'LIMIT', 0, 1)[2] or false
end

-- The fields of `Standing` in lease_store.py, in their order.
local function standing()
  local due, oldest = 0, false
  for _, range in ipairs(due_ranges(now_ms / unit_ms)) do
    local count = redis.call('ZCOUNT', SET, range[1], range[2])
    due = due + count
    if count > 0 and not oldest then
      oldest = first_score(range[1], range[2])
    end
  end
  local held, held_rows = 0, {}
  for _, range in ipairs(held_ranges) do
    local count = redis.call('ZCOUNT', SET, range[1], range[2])
    held = held + count
    if count > 0 then
      local rows = redis.call('ZRANGEBYSCORE', SET, range[1], range[2], 'WITHSCORES', 'LIMIT', 0, STUCK_SHOWN)
      for i = 1, #rows, 2 do
        add(held_rows, {rows[i], rows[i + 1]})
      end
    end
  end
  local members, stuck_rows = redis.call('ZRANGE', STUCK, 0, STUCK_SHOWN - 1), {}
  for i, text in ipairs(call_for_all('HMGET', CLAIMS, members)) do
    local record = parse(text)
    if record then
      add(stuck_rows, {members[i], record.due, record.parked, record.error})
    end
  end
  return {
    now_ms, due, oldest, first_score('(' .. exact(cutoff_ms / unit_ms), '(+inf'),
    held, held_rows, redis.call('ZCARD', STUCK), stuck_rows, redis.call('HLEN', DEAD),
  }
end

local result = steps[step]()

if #put.checks + #put.dead + #put.set > 0 then
  -- These remove nothing. They refuse a claim to a user who would be unable to settle it. And a
  -- server that is out of memory judges a script by its first write, so the set still drains there.
  local absent = 'ffscan:probe:' .. clock[1] .. clock[2]
  redis.call('HDEL', CLAIMS, absent)
  redis.call('ZREM', CHECKS, absent)
end
call_for_all('HSET', CLAIMS, put.claims)
call_for_all('HSET', DEAD, put.dead)
call_for_all('ZADD', CHECKS, put.checks)
call_for_all('ZADD', STUCK, put.stuck)
call_for_all('ZADD', SET, put.set)
call_for_all('ZREM', SET, drop.set)
call_for_all('HDEL', CLAIMS, drop.claims)
call_for_all('ZREM', CHECKS, drop.claims)
call_for_all('ZREM', STUCK, drop.stuck)
call_for_all('HDEL', DEAD, drop.dead)

if step == 'look' then
  return {result, standing()}
end
-- This alone reads after the writes. If a migration refuses that, the result must still get out.
local could_read, state = pcall(standing)
return {result, could_read and state}
