# Many users' sessions on one server. Install it as /etc/execd/execd.yaml, with mode 0600: sessions
# cannot see that directory, so tokens can be rotated while they run.

# Set both tokens, for example from `openssl rand -hex 32`, and only then open the port to others.
#access_token:
#metrics_token:
#host: 0.0.0.0

# Each session sees only its own workspace under /srv/workspaces.
allowed_workspaces: [/srv/workspaces]
tenant_roots: [/srv/workspaces]
allowed_writable: []

# The limits of a session that names none. They need a writable cgroup v2 tree.
session_memory: 2GiB
session_cpus: 1
session_pids: 512
idle_timeout: 30m
run_timeout: 10m

pool_size: 8
max_sessions: 256
upper_max_bytes: 4GiB
upper_total_max_bytes: 200GiB

log_file: /var/log/execd.log
