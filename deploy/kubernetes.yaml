# Two gateways in front of the Service `api`, counting in the Service `redis`. See docs/deploying.md.
apiVersion: v1
kind: ConfigMap
metadata:
  name: penstock-config
data:
  penstock.yaml: |
    listen: 0.0.0.0:8080
    admin: {listen: "0.0.0.0:9280"}
    rules: ../rules
    # Kubernetes sends SIGTERM before every node has stopped routing to the pod.
    shutdown_delay: 10s
    shutdown_timeout: 25s
    upstreams:
      - name: api
        servers: ["http://api:3000"]
    store:
      redis: redis://redis:6379
      gateways: 2
    identity:
      # Name the range of your ingress or load balancer, or all clients share its address.
      trusted_proxies: []
    log: {format: json}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: penstock-rules
data:
  rules.yaml: |
    rules:
      - name: per-ip
        limit: 100/minute
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: penstock
spec:
  replicas: 2
  serviceName: penstock
  podManagementPolicy: Parallel
  # What a gateway has not yet sent to Redis must outlive its pod.
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        resources: {requests: {storage: 1Gi}}
  selector:
    matchLabels: {app.kubernetes.io/name: penstock}
  template:
    metadata:
      labels: {app.kubernetes.io/name: penstock}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "9280"}
    spec:
      # Longer than shutdown_delay and shutdown_timeout together.
      terminationGracePeriodSeconds: 40
      automountServiceAccountToken: false
      # Service links would put PENSTOCK_* variables in the environment.
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: penstock
          image: penstock:0.1.0
          args: [serve, --config=/etc/penstock/config/penstock.yaml]
          env:
            - name: PENSTOCK_ADMIN_TOKEN
              valueFrom:
                secretKeyRef: {name: penstock, key: admin-token}
            - {name: PENSTOCK_DATA, value: /var/lib/penstock/data}
            - name: PENSTOCK_DATABASE
              valueFrom:
                secretKeyRef: {name: penstock, key: database, optional: true}
            - name: PENSTOCK_WORKERS
              valueFrom:
                resourceFieldRef: {resource: requests.cpu}
          ports:
            - {name: http, containerPort: 8080}
            - {name: admin, containerPort: 9280}
          readinessProbe:
            httpGet: {path: /readyz, port: admin}
            periodSeconds: 2
          livenessProbe:
            httpGet: {path: /healthz, port: admin}
            periodSeconds: 10
            timeoutSeconds: 3
          resources:
            requests: {cpu: "1", memory: 256Mi}
            limits: {memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          # Whole folders: Kubernetes never updates a file that is mounted alone.
          volumeMounts:
            - {name: config, mountPath: /etc/penstock/config, readOnly: true}
            - {name: rules, mountPath: /etc/penstock/rules, readOnly: true}
            - {name: data, mountPath: /var/lib/penstock/data}
      volumes:
        - {name: config, configMap: {name: penstock-config}}
        - {name: rules, configMap: {name: penstock-rules}}
---
apiVersion: v1
kind: Service
metadata:
  name: penstock
spec:
  selector: {app.kubernetes.io/name: penstock}
  ports:
    - {name: http, port: 80, targetPort: http}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: penstock
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: penstock}
