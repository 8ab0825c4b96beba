# Two gateways in front of the link shortener, with monitoring. See examples/shortener/README.md.
# Every port is published on loopback only.
name: penstock

x-health: &health {interval: 5s, timeout: 3s, retries: 10}

x-gateway: &gateway
  build: {context: ., target: penstock}
  command: [serve, --config=/etc/penstock/penstock.yaml]
  volumes:
    # A folder, since an editor's rename would not reach a file that is mounted alone.
    - ./examples/shortener/gateway:/etc/penstock:ro
    - access-logs:/var/log/penstock
  depends_on:
    counters: {condition: service_healthy}
    shortener-1: {condition: service_healthy}
    shortener-2: {condition: service_healthy}
  healthcheck:
    <<: *health
    test: [CMD, curl, --fail, --silent, "http://127.0.0.1:9280/readyz"]
  stop_grace_period: 30s
  restart: unless-stopped

x-shortener: &shortener
  build: {context: ., target: shortener}
  depends_on:
    links: {condition: service_healthy}
  healthcheck:
    <<: *health
    test: [CMD, curl, --fail, --silent, "http://127.0.0.1:3000/healthz"]
  restart: unless-stopped

x-redis: &redis
  image: redis:8.2.2-alpine
  healthcheck:
    <<: *health
    test: [CMD, redis-cli, -e, ping]
  restart: unless-stopped

services:
  gateway-1:
    <<: *gateway
    environment:
      PENSTOCK_ADMIN_TOKEN: ${PENSTOCK_ADMIN_TOKEN:-local-only}
      PENSTOCK_ACCESS_LOG: /var/log/penstock/gateway-1.log
    ports: ["127.0.0.1:8080:8080", "127.0.0.1:9280:9280"]

  gateway-2:
    <<: *gateway
    environment:
      PENSTOCK_ADMIN_TOKEN: ${PENSTOCK_ADMIN_TOKEN:-local-only}
      PENSTOCK_ACCESS_LOG: /var/log/penstock/gateway-2.log
    ports: ["127.0.0.1:8081:8080", "127.0.0.1:9281:9280"]

  counters:
    <<: *redis
    command: [--maxmemory, 256mb, --maxmemory-policy, noeviction]

  shortener-1:
    <<: *shortener
    command: ["--listen=0.0.0.0:3000", "--redis=redis://links:6379", --machine=1]

  shortener-2:
    <<: *shortener
    command: ["--listen=0.0.0.0:3000", "--redis=redis://links:6379", --machine=2]

  links:
    <<: *redis
    command: [--appendonly, "yes", --appendfsync, everysec]
    volumes: ["links:/data"]

  prometheus:
    image: prom/prometheus:v3.5.0
    volumes:
      - ./config/prometheus:/etc/prometheus:ro
      - prometheus:/prometheus
    ports: ["127.0.0.1:9090:9090"]
    healthcheck:
      <<: *health
      test: [CMD, wget, -q, --spider, "http://127.0.0.1:9090/-/ready"]
    restart: unless-stopped

  grafana:
    image: grafana/grafana:12.1.1
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/provisioning/dashboards/penstock.json
    volumes:
      - ./config/grafana:/etc/grafana/provisioning:ro
    ports: ["127.0.0.1:3000:3000"]
    depends_on:
      prometheus: {condition: service_healthy}
    healthcheck:
      <<: *health
      test: [CMD, wget, -q, --spider, "http://127.0.0.1:3000/api/health"]
      start_period: 60s
    restart: unless-stopped

volumes:
  access-logs:
  links:
  prometheus:
