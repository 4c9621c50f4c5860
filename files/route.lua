-- Chooses the servers for a request, and holds it while none of them is up. It changes nothing in the request.
--
-- The collection writes ROUTES and STAYS above this text. ROUTES has, for each key's digest, a pool of `all` of its
-- servers, that pool again for `other` requests if they have the same base model, and one for each of the further `models`.
-- A pool has its backend's `name`, its `servers`, and the seconds that a request may `wait` for one.

local QUOTE, BACKSLASH, OBJECT, ARRAY = ('"\\{['):byte(1, 4)
local ESCAPES = { b = "\b", f = "\f", n = "\n", r = "\r", t = "\t" }
local PREFIX = 256 -- the bytes of a bare prompt that stand for its conversation
local LARGE = 1 << 20 -- our copy of a larger body is freed at once
local LEAD = 32 -- the requests that a conversation's server may have beyond twice those of the idlest

-- JSON. HAProxy's json_query gives up on a deep schema and on most escapes. These only find where values end.

local function string_end(text, at)
  while true do
    at = text:find('"', at + 1, true)
    if not at then return #text + 1 end
    local before = at - 1
    while text:byte(before) == BACKSLASH do before = before - 1 end
    if (at - before) % 2 == 1 then return at + 1 end
  end
end

local function value_end(text, at)
  local first = text:byte(at)
  if first == QUOTE then return string_end(text, at) end
  if first ~= OBJECT and first ~= ARRAY then return text:match("^[^,%]}]*()", at) end
  local depth = 0
  while at <= #text do
    local byte = text:byte(at)
    if byte == QUOTE then
      at = string_end(text, at)
    else
      at, depth = at + 1, depth + ((byte == OBJECT or byte == ARRAY) and 1 or -1)
      if depth == 0 then break end
    end
    at = text:match('^[^%[%]{}"]*()', at)
  end
  return at
end

-- A name or an id. Nothing if another kind of value is there.
local function short_string(text, at)
  local after = at and text:byte(at) == QUOTE and string_end(text, at)
  if not after or after - at > 4096 then return nil end
  local high
  return (text:sub(at + 1, after - 2):gsub("\\(.)(%x?%x?%x?%x?)", function(letter, digits)
    if letter ~= "u" then return (ESCAPES[letter] or letter) .. digits end
    local code = tonumber(digits, 16) or 0
    if code & 0xFC00 == 0xD800 then
      high = code
      return ""
    end
    return utf8.char(high and code & 0xFC00 == 0xDC00 and 0x10000 + (high - 0xD800 << 10) + code - 0xDC00 or code)
  end))
end

-- Where each value of the object at `at` begins, and where the object's last one ends.
local function fields(text, at)
  local found = {}
  while true do
    local name = text:match('^%s*[{,]%s*()"', at)
    local value = name and text:match("^%s*:%s*()", string_end(text, name))
    if not value then return found, at end
    found[short_string(text, name) or ""], at = value, value_end(text, value)
  end
end

local function form_field(body, boundary, name)
  local at = 1
  while true do
    local _, part = body:find("--" .. boundary, at, true)
    local _, headers_end = body:find("\r\n\r\n", part or #body, true)
    if not headers_end then return nil end
    local headers = body:sub(part, math.min(headers_end, part + 4096))
    at = body:find("\r\n--" .. boundary, headers_end - 1, true) or #body
    if headers:lower():find(';%s*name="?' .. name .. '["; \r]') then return body:sub(headers_end + 1, at - 1) end
  end
end

-- What every turn of a conversation repeats: the client's name for it, or else what the user said first.
local function conversation(body, top)
  local named = short_string(body, top.session_id) or short_string(body, top.prompt_cache_key)
  if named then return named end
  local list = top.messages or top.input or top.prompt
  if not list then return nil end
  local at = body:match("^%[%s*(){", list)
  while at do
    local message, after = fields(body, at)
    if message.content and short_string(body, message.role) == "user" then
      return body:sub(message.content, value_end(body, message.content) - 1)
    end
    at = body:match("^%s*}%s*,%s*(){", after)
  end
  return body:sub(list, math.min(value_end(body, list) - 1, list + PREFIX))
end

-- The request's model, the stored response that it names, and its conversation.
local function read(txn)
  local path, body = txn.sf:path(), txn.sf:req_body()
  if txn.sf:method() == "GET" or body == "" then
    return txn.f:url_param("model") and txn.sc:url_dec(txn.sf:url_param("model")), path:match("^/v1/responses/([^/]+)")
  end
  local kind = txn.sf:req_fhdr("content-type")
  if kind:lower():find("^multipart/") then
    local value = kind:lower():match(";%s*boundary=()")
    return value and form_field(body, kind:match('^"([^"]+)"', value) or kind:match("^[^; ]*", value), "model")
  end
  local top = fields(body, body:match("^\xEF\xBB\xBF()") or 1)
  local response = path:match("^/v1/responses/([^/]+)/cancel$") or short_string(body, top.previous_response_id)
  local topic = STAYS and (txn.f:req_fhdr("x-session-id") or conversation(body, top))
  return short_string(body, top.model), response, topic and txn.c:crc32(topic)
end

-- A version's settings decide whether Lua gets a sample of yes or no as a number.
local function yes(sample)
  return sample == 1 or sample == true
end

local function up(txn, pool)
  local found = {}
  for _, server in ipairs(pool.servers) do
    if yes(txn.f:srv_is_up(pool.name .. "/" .. server)) then found[#found + 1] = server end
  end
  return found
end

-- vLLM keeps a response on the server that made it.
local function keeper(txn, servers, response)
  if not response:find("^[%w_-]+$") then return nil end
  for _, server in ipairs(servers) do
    local socket = core.tcp()
    socket:settimeout(5)
    local line = socket:connect(ASK) and socket:send(
      ("GET /v1/responses/%s HTTP/1.1\r\nHost: router\r\nServer: %s\r\nAuthorization: %s\r\n\r\n")
        :format(response, server, txn.sf:req_fhdr("authorization"))
    ) and socket:receive("*l")
    socket:close()
    if line and line:find("^%S+ 200") then return server end
  end
end

-- Each conversation ranks the servers in an order of its own, so one that leaves moves only its own conversations.
local function favourite(txn, pool, servers, topic)
  local loads, idlest = {}, math.huge
  for _, server in ipairs(servers) do
    loads[server] = STAYS == "unless_busy" and txn.f:srv_conn(pool.name .. "/" .. server) or 0
    idlest = math.min(idlest, loads[server])
  end
  local chosen, best
  for _, server in ipairs(servers) do
    local rank = (tonumber(server:sub(-8), 16) << 32 | topic) * 0x9E3779B97F4A7C15
    rank = (rank ~ rank >> 32) * 0xBF58476D1CE4E5B9
    if loads[server] <= 2 * idlest + LEAD and (not best or rank > best) then chosen, best = server, rank end
  end
  return chosen
end

core.register_action("route", { "http-req" }, function(txn)
  local routes = ROUTES[txn:get_var("txn.key")]
  local model, response, topic
  if next(routes.models) or STAYS or txn.sf:path():find("^/v1/responses") then
    model, response, topic = read(txn)
    if txn.f:req_body_len() > LARGE then collectgarbage() end
  end
  if model == "" then model = nil end
  local pool = routes.models[model] or routes.other or (response and not model and routes.all)
  if not pool then return txn:set_var("txn.refusal", model and "unknown" or "unnamed") end

  -- After a reload, this process learns nothing more. The configuration then passes the request to its successor.
  local deadline = core.now().sec + pool.wait
  while txn.f:nbsrv(pool.name) < 2 and #up(txn, pool) == 0 and not yes(txn.f:stopping()) do
    if core.now().sec >= deadline then return txn:set_var("txn.refusal", "down") end
    core.msleep(100)
  end

  txn:set_var("txn.pool", pool.name)
  if (response or topic) and #pool.servers > 1 then
    local servers = up(txn, pool)
    local server = response and keeper(txn, servers, response) or topic and favourite(txn, pool, servers, topic)
    if server then txn:set_var("txn.server", server) end
  end
end)
