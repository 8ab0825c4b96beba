# Rules to start from. Every rule that matches a request applies to it, whatever their order.
# A saved edit is live within a second, if the tests below still pass. Try one first with:
#
#   penstock check --rules rules --user header.x-user-id
#   penstock explain --rules rules --user header.x-user-id -H 'x-user-id: 42' http://localhost/search
#
# docs/rules.md lists every field, and docs/recipes.md has complete policies.

# A gateway refuses an edit that breaks a test, and keeps the rules that it has. See docs/changing-rules.md.
# The tests stand first, so that a file which is cut short fails them.
tests:
  - name: a visitor gets in
    steps:
      - {request: {url: /}, expect: allowed}
      - {wait: 1m}
      - {request: {url: /search, user: "42"}, expect: allowed}

  - name: a flood is refused, holds up nobody else, and is forgiven
    steps:
      - {request: {url: /, ip: 192.0.2.7}, send: 1000, expect: {limited_by: per-ip}}
      - {request: {url: /, ip: 192.0.2.8}, expect: allowed}
      - {request: {url: /healthz, ip: 192.0.2.7}, expect: allowed}
      - {wait: 1h}
      - {request: {url: /, ip: 192.0.2.7}, expect: allowed}

  - name: a user gains nothing by a new address
    steps:
      - {request: {url: /search, user: "42", ip: 192.0.2.7}, send: 1/second, for: 10m}
      - {request: {url: /search, user: "42", ip: 192.0.2.8}, expect: {limited_by: per-user}}

  - name: only failed logins lock an address out
    steps:
      - {request: {url: /login, method: POST}, send: 1/minute, for: 10m, expect: allowed}
      - {request: {url: /login, method: POST, status: 401}, send: 1/minute, for: 10m, expect: {limited_by: failed-logins}}

rules:
  # Each address gets 20 requests at once, then one more every second.
  # Behind a load balancer, set identity.trusted_proxies, or all clients share its address.
  - name: per-ip
    limit: 60/minute
    burst: 20

  # Each user gets an hourly quota, from however many addresses. A gateway takes this rule only
  # if identity.user, --user or identity.jwt says where the user comes from. The demo and
  # config/penstock.yaml name the X-User-Id header.
  - name: per-user
    key: user
    if_missing: skip
    limit: 1000/hour
    algorithm: sliding_window_counter
    overrides:
      # A search uses up ten requests of that quota.
      - {when: {path: /search}, cost: 10}

  # Only failed logins count. An address that goes on after five is locked out for 15 minutes.
  - name: failed-logins
    match: {method: POST, path: /login}
    limit: 5/10m
    algorithm: sliding_window_log
    count_status: [401, 403]
    ban: 15m
    message: Too many failed logins. Try again later.

  # No limit applies to health checks.
  - name: health-checks
    match: {method: GET, path: /healthz}
    action: exempt
