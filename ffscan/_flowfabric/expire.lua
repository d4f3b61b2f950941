#!lua
-- Times out one suspension, with the effects and replies of FlowFabric's ff_expire_suspension.
-- Beyond that, it checks the tenant, refuses keys that were built from a stale read, and makes
-- sure that every write can succeed before it makes one: a script cannot be rolled back.

local core_key, suspension_key, waitpoint_key, condition_key, attempt_key, stream_key,
  timeouts_key, suspended_key, terminal_key, eligible_key, tags_key = unpack(KEYS, 1, 11)
local COMPOSITE, ADDITIONAL = 12, 15 -- three composite keys; then waitpoint and condition pairs
local id, read_waitpoint, read_attempt, read_lane, read_additional, namespace, tag, tag_value =
  unpack(ARGV)
local CHANNEL = 'ff:dag:completions'
local call = redis.call

local function is_set(value)
  return value and value ~= ''
end

local function cleaned(reason)
  call('ZREM', timeouts_key, id)
  return { 1, 'OK', reason }
end

local function exists(key, kind)
  local found = call('TYPE', key).ok
  if found ~= kind and found ~= 'none' then
    error({ err = 'WRONGTYPE ' .. key .. ' is a ' .. found .. ', not a ' .. kind })
  end
  return found == kind
end

local function need(command, ...)
  if not redis.acl_check_cmd(command, ...) then
    local also = command == 'publish' and ' on the channel &' .. CHANNEL or ''
    error({ err = "NOPERM it may not run the '" .. command .. "' command" .. also })
  end
end

local phase, its_namespace, waitpoint, attempt, lane, flow, created_at, priority = unpack(
  call('HMGET', core_key, 'lifecycle_phase', 'namespace', 'current_waitpoint_id',
    'current_attempt_index', 'lane_id', 'flow_id', 'created_at', 'priority'))

if (namespace ~= '' and its_namespace ~= namespace)
  or (tag ~= '' and (not phase or call('HGET', tags_key, tag) ~= tag_value)) then
  return { 0, 'stale_read' }
end
if not phase and call('EXISTS', core_key) == 0 then
  return cleaned('not_found_cleaned')
end
if phase ~= 'suspended' then
  return cleaned('not_suspended_cleaned')
end

local suspension, closed_at, timeout_at, behavior, additional = unpack(
  call('HMGET', suspension_key, 'suspension_id', 'closed_at', 'timeout_at', 'timeout_behavior',
    'additional_waitpoints_json'))
if not is_set(suspension) or is_set(closed_at) then
  return cleaned('no_active_suspension_cleaned')
end

local deadline = tonumber(timeout_at or '0')
if not deadline or deadline ~= deadline then
  return { 0, 'timeout_at_is_not_a_number' }
end
local clock = call('TIME')
local now = string.format('%.0f', clock[1] * 1000 + math.floor(clock[2] / 1000))
if deadline == 0 or deadline > tonumber(now) then
  return { 1, 'OK', 'not_yet_due' }
end
if (waitpoint or '') ~= read_waitpoint or (attempt or '') ~= read_attempt
  or (lane or '') ~= read_lane or (additional or '') ~= read_additional then
  return { 0, 'stale_read' }
end

behavior = behavior or 'fail'
exists(timeouts_key, 'zset')
need('hset', core_key, '', '')
need('zrem', timeouts_key, id)

if behavior == 'escalate' then
  call('HSET', core_key, 'ownership_state', 'unowned', 'eligibility_state', 'not_applicable',
    'blocking_reason', 'paused_by_operator',
    'blocking_detail', 'suspension escalated: timeout at ' .. timeout_at,
    'terminal_outcome', 'none', 'public_state', 'suspended', 'last_mutation_at', now)
  call('HSET', suspension_key, 'reason_code', 'waiting_for_operator_review',
    'timeout_at', '', 'timeout_behavior', '')
  call('ZREM', timeouts_key, id)
  return { 1, 'OK', 'escalate', 'suspended' }
end

local resumes = behavior == 'auto_resume' or behavior == 'auto_resume_with_timeout_signal'
local outcome = ({ cancel = 'cancelled', expire = 'expired' })[behavior] or 'failed'
local reason = 'timed_out_' .. (resumes and 'auto_resume' or outcome == 'failed' and 'fail' or behavior)
local announces = not resumes and is_set(flow)

need('del', KEYS[COMPOSITE])
need('zadd', terminal_key, 0, id)
if announces then
  need('publish', CHANNEL, '')
end
exists(suspended_key, 'zset')
exists(resumes and eligible_key or terminal_key, 'zset')
exists(waitpoint_key, 'hash')
exists(condition_key, 'hash')
local waitpoints, conditions = { waitpoint_key }, { condition_key }
for i = ADDITIONAL, #KEYS, 2 do
  waitpoints[#waitpoints + 1] = exists(KEYS[i], 'hash') and KEYS[i] or nil
  conditions[#conditions + 1] = exists(KEYS[i + 1], 'hash') and KEYS[i + 1] or nil
end
local has_stream = not resumes and exists(stream_key, 'hash')
local ends_attempt = not resumes and is_set(attempt)
if ends_attempt then
  exists(attempt_key, 'hash')
end

call('HSET', suspension_key, 'closed_at', now, 'close_reason', reason)
for _, key in ipairs(waitpoints) do
  call('HSET', key, 'state', 'closed', 'closed_at', now, 'close_reason', reason)
end
for _, key in ipairs(conditions) do
  call('HSET', key, 'closed', '1', 'closed_at', now, 'closed_reason', reason)
end
call('DEL', unpack(KEYS, COMPOSITE, COMPOSITE + 2))
call('ZREM', timeouts_key, id)
call('ZREM', suspended_key, id)

local function leave_suspension(...)
  call('HSET', core_key, 'ownership_state', 'unowned', 'blocking_detail', '',
    'current_suspension_id', '', 'current_waitpoint_id', '',
    'last_transition_at', now, 'last_mutation_at', now, ...)
end

if resumes then
  leave_suspension('lifecycle_phase', 'runnable', 'eligibility_state', 'eligible_now',
    'blocking_reason', 'waiting_for_worker', 'terminal_outcome', 'none',
    'attempt_state', 'attempt_interrupted', 'public_state', 'waiting')
  -- Up to 16 digits, and Lua's own formatting keeps 14.
  local score = (tonumber(created_at) or 0) - (tonumber(priority) or 0) * 1e12
  call('ZADD', eligible_key, string.format('%.0f', score), id)
  return { 1, 'OK', 'auto_resume', 'waiting' }
end

local failure = 'suspension_timeout:' .. behavior
leave_suspension('lifecycle_phase', 'terminal', 'eligibility_state', 'not_applicable',
  'blocking_reason', 'none', 'terminal_outcome', outcome, 'attempt_state', 'attempt_terminal',
  'public_state', outcome, 'failure_reason', failure, 'completed_at', now)
if ends_attempt then
  call('HSET', attempt_key,
    'attempt_state', behavior == 'cancel' and 'ended_cancelled' or 'ended_failure',
    'ended_at', now, 'failure_reason', failure, 'suspended_at', '', 'suspension_id', '')
end
if has_stream then
  call('HSET', stream_key, 'closed_at', now, 'closed_reason', 'suspension_timeout')
end
call('ZADD', terminal_key, now, id)
if announces then
  call('PUBLISH', CHANNEL, cjson.encode({ execution_id = id, flow_id = flow, outcome = outcome }))
end
return { 1, 'OK', behavior, outcome }
