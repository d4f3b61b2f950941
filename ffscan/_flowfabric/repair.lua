#!lua
-- Repairs one execution's entries, provided that nothing about it has changed since it was judged.
-- It repeats the reads of that judgement (core, tenant and entries) and compares their replies.
--
-- ARGV: the replies as they were, the number of reads, and then the reads and the writes.
-- Each is its number of arguments, its name, the position of its key in KEYS, and the arguments.

local function encode(reply)
  if not reply then
    return '-'
  elseif type(reply) ~= 'table' then
    return #tostring(reply) .. ':' .. reply
  elseif reply.err then
    return string.find(reply.err, 'WRONGTYPE') and '!' or error(reply)
  end
  local parts = {}
  for i, each in ipairs(reply) do
    parts[i] = encode(each)
  end
  return table.concat(parts)
end

local commands, at = {}, 3
while at <= #ARGV do
  local count = tonumber(ARGV[at])
  local key = KEYS[tonumber(ARGV[at + 2])]
  commands[#commands + 1] = { ARGV[at + 1], key, unpack(ARGV, at + 3, at + 2 + count) }
  at = at + 3 + count
end

local reads, replies = tonumber(ARGV[2]), {}
for i = 1, reads do
  replies[i] = encode(redis.pcall(unpack(commands[i])))
end
if table.concat(replies) ~= ARGV[1] then
  return 0
end

for i = reads + 1, #commands do
  if not redis.acl_check_cmd(unpack(commands[i])) then
    return { err = "NOPERM it may not run the '" .. string.lower(commands[i][1]) .. "' command" }
  end
end
for i = reads + 1, #commands do
  redis.call(unpack(commands[i]))
end
return 1
