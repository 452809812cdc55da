# A fleet of daemons. A session lives in the pod that made it, so clients address single pods:
# execd-0.execd, execd-1.execd and so on. First create the tokens:
#
#   kubectl create secret generic execd --from-literal=token="$(openssl rand -hex 32)" \
#     --from-literal=metrics-token="$(openssl rand -hex 32)"
apiVersion: v1
kind: Service
metadata:
  name: execd
  labels:
    app.kubernetes.io/name: execd
spec:
  clusterIP: None
  # A pod that is not ready keeps its DNS name, so that its clients can still delete their sessions.
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/name: execd
  ports:
    - name: http
      port: 44772
      targetPort: http
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: execd
data:
  execd.yaml: |
    allowed_workspaces: [/workspace]
    allowed_writable: [/workspace]
    pool_size: 8
    max_sessions: 256
    # Below the volume's sizeLimit, past which the kubelet evicts the pod.
    upper_total_max_bytes: 32GiB
    upper_max_bytes: 4GiB
    # Gives each session a cgroup, and stops the kernel from killing the whole container for memory.
    claim_cgroup: true
    # A process that passes this is killed, and nothing outside its session notices. Scratch files count too.
    session_memory: 1GiB
    scratch_max_bytes: 1GiB
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: execd
spec:
  serviceName: execd
  replicas: 2
  podManagementPolicy: Parallel
  selector:
    matchLabels:
      app.kubernetes.io/name: execd
  template:
    metadata:
      labels:
        app.kubernetes.io/name: execd
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "44772"
        prometheus.io/path: /metrics/prometheus
    spec:
      # Sessions can read the container's files, and would find the credentials there.
      automountServiceAccountToken: false
      # Sessions would otherwise inherit the address of every Service in the namespace.
      enableServiceLinks: false
      terminationGracePeriodSeconds: 60
      containers:
        - name: execd
          image: registry.example.com/execd:0.2.0
          env:
            - name: EXECD_ACCESS_TOKEN
              valueFrom:
                secretKeyRef:
                  name: execd
                  key: token
            - name: EXECD_METRICS_TOKEN
              valueFrom:
                secretKeyRef:
                  name: execd
                  key: metrics-token
                  optional: true
            - name: EXECD_CONFIG
              value: /etc/execd/execd.yaml
            # IPv4 and IPv6.
            - name: EXECD_HOST
              value: "::"
          # As PID 1 it must reap orphans.
          args: [--init=true]
          ports:
            - name: http
              containerPort: 44772
          securityContext:
            runAsUser: 0
            allowPrivilegeEscalation: true # SYS_ADMIN implies it.
            # The runtime's default profiles forbid mounting. Sessions get execd's own filter.
            seccompProfile:
              type: Unconfined
            appArmorProfile:
              type: Unconfined
            seLinuxOptions:
              type: spc_t
            capabilities:
              drop: [ALL]
              add:
                # Namespaces and mounts
                - SYS_ADMIN
                - SYS_CHROOT
                # Loopback in a private network
                - NET_ADMIN
                # Other users' files, and overlay copy-up
                - CHOWN
                - DAC_OVERRIDE
                - FOWNER
                - FSETID
                - MKNOD
                - SETFCAP
                # Dropping privileges
                - SETUID
                - SETGID
                - SETPCAP
                # Finding and stopping other users' processes
                - KILL
                - SYS_PTRACE
          # /ready needs no token, and no limit refuses it. The daemon listens once it has recovered its layers.
          startupProbe:
            httpGet:
              path: /ready
              port: http
            periodSeconds: 1
            timeoutSeconds: 5
            failureThreshold: 120
          readinessProbe:
            httpGet:
              path: /ready
              port: http
            timeoutSeconds: 5
          # A restart ends every session, so this one is patient.
          livenessProbe:
            httpGet:
              path: /ready
              port: http
            periodSeconds: 20
            timeoutSeconds: 10
            failureThreshold: 6
          resources:
            requests:
              cpu: "2"
              memory: 4Gi
            limits:
              memory: 4Gi
          volumeMounts:
            # A layer cannot lie on the container's root, which is itself an overlay.
            - name: layers
              mountPath: /var/lib/execd/isolation
            - name: workspace
              mountPath: /workspace
            # With subPath, the kubelet would never update the file.
            - name: settings
              mountPath: /etc/execd
              readOnly: true
      volumes:
        - name: layers
          emptyDir:
            sizeLimit: 48Gi
        - name: workspace
          emptyDir: {}
        - name: settings
          configMap:
            name: execd
