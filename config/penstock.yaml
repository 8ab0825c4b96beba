# A configuration to start from: penstock serve --config config/penstock.yaml
# Flags and PENSTOCK_* variables beat what is written here. docs/configuration.md leads to every field.

listen: 0.0.0.0:8080
# tls: {cert: chain.pem, key: key.pem}

# Metrics, health checks and the dashboard. To open them to other machines, set PENSTOCK_ADMIN_TOKEN too.
admin:
  listen: 127.0.0.1:9280

# A file or a folder. Paths are relative to this file.
rules: rules

# A request goes to the first upstream whose `match` holds.
upstreams:
  - name: api
    servers: [http://127.0.0.1:3000]
    # match: {host: api.example.com}
    # capacity: auto
    # health: {path: /healthz, every: 5s}

store:
  # Gateways that name the same Redis enforce each limit together. Without it, each counts on its own.
  # redis: redis://127.0.0.1:6379
  # While Redis is down, each gateway enforces its share of every limit.
  on_failure: local

# Credits and long quotas outlast a restart in this folder. Default: penstock-data in the working directory.
# data: /var/lib/penstock
# Gateways that share a Redis keep them safe in a database. PENSTOCK_DATABASE keeps its password out of this file.
# database: postgres://penstock@db/penstock

identity:
  # The load balancers in front of the gateway. X-Forwarded-For is believed only from these.
  trusted_proxies: []
  # A client can send any header it likes, so a proxy in front must set this one and drop the client's own.
  user: header.x-user-id
  # Without such a proxy, remove `user`, and take users from verified bearer tokens:
  # jwt: {jwks: https://auth.example.com/jwks.json, issuer: https://auth.example.com, audience: api}

log:
  format: text
  # access: "-"
