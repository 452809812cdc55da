# Every setting of execd. Use it with `execd --config FILE`; flags and variables take precedence.
# A value shown is the default, unless its comment gives another.
# Sizes read like 32MiB or 2GB, durations like 200ms or 1h.
# A running daemon applies a change when the file is saved, unless the comment ends in "restart".

# ---- Server ----

# Address to listen on [default: 127.0.0.1, or 0.0.0.0 when OPENSANDBOX_ID is set] (restart)
#host: 127.0.0.1

# Port to listen on; 0 picks a free one (restart)
#port: 44772

# PEM file of the port's certificate, then its chain. With it, the port takes only TLS [default: none] (restart)
#tls_cert_file: /etc/execd/tls.crt

# PEM file of that certificate's private key [default: none] (restart)
#tls_key_file: /etc/execd/tls.key

# Token that every request must carry, or sha256: and its hash in hexadecimal [default: none]
#access_token: change-me

# Bearer token that can read the metrics and nothing else [default: none]
#metrics_token: change-me-too

# error, warn, info, debug, or a syslog number from 0 to 7
#log_level: info

# Form of log lines; auto is text at a terminal, and JSON elsewhere (restart)
#log_format: auto

# File to append logs to [default: standard output] (restart)
#log_file: /var/log/execd.log

# How long replies in progress may take to finish after SIGTERM
#graceful_shutdown_timeout: 5s

# Whether output events keep their line endings
#line_endings: keep

# Largest JSON request body
#max_body_bytes: 16MiB

# Deepest nesting of arrays and objects in a JSON request body
#max_json_depth: 64

# Memory for all request bodies together; 0 is unlimited
#bodies_total_max_bytes: 128MiB

# Memory for all replies that wait for their clients to read them; 0 is unlimited
#streams_total_max_bytes: 128MiB

# Output kept for all commands, background runs and terminals; 0 is unlimited
#logs_total_max_bytes: 256MiB

# Most open connections; past it, only /ping, /ready and DELETE are served
#max_connections: 8192

# Most connections that the relay holds for all sessions' networks together
#max_relayed_connections: 16384

# Most connections that the relay holds for one session's network
#max_connections_per_session: 512

# Most file descriptors that the daemon may have open, at least 128 [default: the hard RLIMIT_NOFILE]
#max_descriptors: 65536

# How long a connection may be idle or take over a request's headers; 0 is unlimited
#header_timeout: 2m

# ---- Commands on the host ----

# File of variables that host commands and shell sessions get [default: envs, in the state directory]
# (restart)
#envs_file: /opt/opensandbox/.env

# Most commands running at once on the host
#max_commands: 1024

# Most shell sessions, on the host and in sandboxes together
#max_shell_sessions: 1024

# How long a finished command's status and log are kept (restart)
#command_retention: 24h

# ---- Isolated sessions ----

# Back end that builds sandboxes (restart)
#isolator: auto

# The bubblewrap program [default: bwrap, on PATH] (restart)
#bwrap_path: bwrap

# The shell that commands and sessions run [default: bash, or sh where there is none] (restart)
#shell: /bin/sh

# Warm sandboxes kept for each kind of session in recent use; 0 turns the pool off
#pool_size: 4

# Most live isolated sessions
#max_sessions: 1024

# Most ended sessions that are kept
#max_retained_sessions: 16384

# Most runs in progress in one session, and most commands or shell sessions in one sandbox
#max_runs_per_session: 64

# Most runs in progress in all sessions together, with sandboxes' commands
#max_runs: 8192

# Most file requests in progress, on the host and in sessions together
#max_file_requests: 1024

# Most requests that wait for their turn in one session
#max_queued_per_session: 1024

# Most checkpoints that one session keeps
#max_checkpoints: 4096

# Memory for the saved shell state of all sessions and checkpoints; 0 is unlimited
#shell_state_total_max_bytes: 128MiB

# Most terminals, on the host and in sessions together
#max_terminals: 1024

# Directories that may hold workspaces [default: any]
#allowed_workspaces: [/workspace]

# Directories that may hold `binds` and `extra_writable` [default: /workspace,/mnt,/media,/data]
#allowed_writable: [/workspace, /mnt, /media, /data]

# Directories in which each session sees only its own workspaces [default: none]
#tenant_roots: [/workspace/tenants]

# Whether a session on the host's root may have the container profile, and so take any uid
#allow_container_profile: false

# Memory limit of a session that names none [default: none]
#session_memory: 2GiB

# Processor limit of a session that names none, such as 0.5 [default: none]
#session_cpus: 1.5

# Limit on the processes and threads of a session that names none [default: none]
#session_pids: 512

# What becomes of a sandbox whose resourceLimits this host cannot enforce
#unenforced_limits: refuse

# How long the create of a sandbox waits for its image and its start, before it answers Pending
#create_wait: 25s

# A delegated cgroup v2 directory for the sessions' groups [default: the daemon's own cgroup]
# (restart)
#cgroup_root: /sys/fs/cgroup/execd

# Whether to make a container's read-only cgroup writable, and clear its memory.oom.group (restart)
#claim_cgroup: false

# System calls that sessions and hardened processes may not make; replaces the built-in list (restart)
#seccomp_deny: [mount, unshare, ptrace, bpf]

# A compiled seccomp filter, loaded on top of the deny list if it exists (restart)
#seccomp_profile: /etc/execd/seccomp.bpf

# Idle timeout of a session that names none; 0 is none [default: by request form]
#idle_timeout: 30m

# Timeout of a run that names none; 0 is none [default: by request form]
#run_timeout: 5m

# ---- Layers ----

# State directory, which holds the layers [default: /var/lib/execd/isolation for root, else
# ~/.local/state/execd] (restart)
#upper_root: /var/lib/execd/isolation

# Most that one session's layers may hold; 0 is unlimited
#upper_max_bytes: 8GiB

# Size of all stored layers at which creating more is refused; 0 is unlimited
#upper_total_max_bytes: 64GiB

# Size of each private /tmp, /var/tmp, /dev/shm and home directory; 0 is half the memory
#scratch_max_bytes: 8GiB

# Largest diff, before compression; 0 is unlimited
#diff_max_bytes: 4GiB

# How long a layer is retained where its session names no time
#retain: 1h

# Whether sessions may commit
#allow_commit: true

# Whether commit keeps setuid bits, security attributes and device nodes
#allow_privileged_commit: false

# How long a commit waits for work in progress
#commit_wait: 10s

# How long a transfer may make no progress before it is cut off
#stall_timeout: 60s

# ---- Images ----

# Size of the image store above which unused pulled images are evicted; 0 is unlimited
#images_max_bytes: 128GiB

# Most bytes that one pull or load may unpack; 0 is unlimited
#max_image_bytes: 128GiB

# Most files, directories and links that one pull or load may unpack
#max_image_entries: 10000000

# ---- Registries ----

# Images that may be used, pulled and pushed, as whole references in which * is any text [default: any]
#allowed_images: ["docker.io/library/*", "registry.example.org/tasks/*"]

# Registries that the daemon may contact, besides mirrors, each as host or host:port [default: any]
#allowed_registries: [registry.example.org]

# Registries that may be reached over plain HTTP, besides those on loopback [default: none]
#insecure_registries: ["registry.lan:5000"]

# Mirrors that a pull tries first, each as registry=URL, or as a URL alone for Docker Hub [default: none]
#registry_mirrors: ["docker.io=https://mirror.example.org"]

# File of credentials for registries, in the form of Docker's config.json [default: Docker's own] (restart)
#registry_auth_file: /etc/execd/auth.json

# PEM file of certificate authorities that are trusted for registries, besides the system's [default: none]
# (restart)
#registry_ca_file: /etc/execd/registry-ca.pem

# Most layers on their way to or from registries at once, and most loads; the others wait (restart)
#max_layer_transfers: 8

# Most pulls, pushes, loads and saves in progress
#max_image_transfers: 1024

# ---- Init, hardening and audit ----

# Run as the container's init, with the arguments after `--` as its entrypoint (restart)
#init: false

# How long init waits between SIGTERM and SIGKILL (restart)
#init_grace: 10s

# Whether the API, the hooks and the entrypoint wait for POST /internal/init, which needs no token (restart)
#runtime_init: false

# Whether POST /internal/init needs the token in force even under runtime_init (restart)
#init_auth: false

# Whether host processes lose their capabilities and get the seccomp deny list (restart)
#hardening: false

# Capabilities that host processes keep under hardening [default: none] (restart)
#keep_capabilities: [CAP_NET_BIND_SERVICE]

# Whether Landlock confines host processes to a list of paths (restart)
#landlock: false

# More paths that Landlock lets them write [default: none] (restart)
#landlock_extra_writable: [/var/cache]

# More paths that Landlock lets them read and run [default: none] (restart)
#landlock_extra_readable: [/srv]

# Make clone3 look missing, for runtimes on which it fails in another way (restart)
#clone3_compat: false

# Whether to record exec, connect and privilege events with eBPF (restart)
#audit: false

# Kinds of event that the audit records [default: exec,connect,privilege] (restart)
#audit_observe: [exec, connect, privilege]

# File that the audit appends to, and rotates (restart)
#audit_file: /var/log/opensandbox/ebpf-audit.jsonl

# ---- OTLP export ----

# URL of an OTLP/HTTP collector, to which /v1/metrics is added [default: no export] (restart)
#otlp_endpoint: http://127.0.0.1:4318

# Whole URL to export metrics to, in place of otlp_endpoint [default: none] (restart)
#otlp_metrics_endpoint: http://127.0.0.1:4318/v1/metrics

# Headers of each export, as name=value,name=value [default: none] (restart)
#otlp_headers: authorization=Bearer%20change-me

# Headers of each export, in place of otlp_headers [default: none] (restart)
#otlp_metrics_headers: authorization=Bearer%20change-me

# PEM file of certificate authorities that are trusted for the collector, besides the system's [default: none] (restart)
#otlp_ca_file: /etc/execd/collector-ca.pem

# Milliseconds between exports, at least 100 (restart)
#otlp_interval_ms: 60000

# Attributes of every exported point, each as name=value [default: none] (restart)
#otlp_attributes: [cluster=dev, team=agents]

# ---- Code execution ----

# URL of the Jupyter server (restart)
#jupyter_host: http://127.0.0.1:44771

# Token of the Jupyter server (restart)
#jupyter_token: change-me

# PEM file of certificate authorities that are trusted for Jupyter, besides the system's [default: none] (restart)
#jupyter_ca_file: /etc/execd/jupyter-ca.pem

# Accepted for compatibility; nothing is polled (restart)
#jupyter_idle_poll_interval: 100ms

# How long creating a context waits for Jupyter to come up
#jupyter_wait: 20s

# Most code contexts
#max_contexts: 256

# Most SQL calls in progress at once
#max_sql_calls: 64

# Largest rich result of a cell, or table of an SQL statement; 0 is unlimited
#max_result_bytes: 32MiB

# Database of the `sql` language (restart)
#sql_url: mysql://root@127.0.0.1:3306/sandbox
