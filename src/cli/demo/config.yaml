rules: rules

identity:
  # The sample customers call from this machine, and give their addresses in X-Forwarded-For.
  trusted_proxies: [127.0.0.0/8, "::1"]
  accounts: {key: header.x-api-key, unknown: anonymous}

prices:
  models:
    chat-small: {input: 0.15, output: 0.6}
    chat-large: {input: 2.5, output: 10}

upstreams:
  - name: models
    match: {host: models.example}
    servers: [{name: east, url: "http://$API"}, {name: west, url: "http://$API"}]
    api: openai
  - {name: shop, match: {host: shop.example}, servers: ["http://$API"]}
  - name: exports
    match: {host: exports.example}
    servers: ["http://$API"]
    capacity:
      concurrency: 2
      max_wait: 1s
      priorities: [{when: {account.plan: enterprise}, priority: high}]
  - {name: echo, servers: ["http://$ECHO"]}
