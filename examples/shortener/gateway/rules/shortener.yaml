tests:
  - name: a client that has made too many links can still follow them
    steps:
      - {request: {url: /api/links, method: POST}, send: 20, expect: {limited_by: create}}
      - {request: {url: /abc, status: 301}, expect: allowed}

  - name: guessing at codes is stopped
    steps:
      - {request: {url: /abc, status: 404}, send: 10/second, for: 1m, expect: {limited_by: guessing}}

rules:
  # A link is kept for good, so making one is limited by the minute and by the day.
  - name: create
    match: &creation {method: POST, path: /api/links}
    limit: 10/minute
    algorithm: sliding_window_log

  - name: create-daily
    match: *creation
    limit: 500/day
    algorithm: sliding_window_counter

  # Following links draws on a counter of its own, so a client that made too many can still use them.
  - name: redirect
    unless: *creation
    limit: 20/second
    burst: 200

  # Only misses count here: they are what guessing at codes looks like.
  - name: guessing
    match: {method: GET, path: "/{code}"}
    limit: 100/minute
    count_status: [404]
    ban: 10m
