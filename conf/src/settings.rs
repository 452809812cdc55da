//! Every setting, declared once: when it applies, its key, type, default, flag and variable.

#[cfg(test)]
mod tests;

use std::net::{IpAddr, Ipv4Addr};
use std::path::PathBuf;

use crate::table::settings;
use crate::values::{
    IsolatorChoice, LineEndings, List, LogFormat, LogLevel, Secret, Size, Span, UnenforcedLimits,
};

pub(crate) const DEFAULT_SQL_URL: &str = "mysql://root@127.0.0.1:3306/sandbox";

settings! {
    /// Address to listen on [default: 127.0.0.1, or 0.0.0.0 when OPENSANDBOX_ID is set]
    fixed host: IpAddr = default_host(), (env = "EXECD_HOST");
    /// Port to listen on; 0 picks a free one [default: 44772]
    fixed port: u16 = 44772, (env = "EXECD_PORT");
    /// PEM file of the port's certificate, then its chain. With it, the port takes only TLS [default: none]
    fixed tls_cert_file: PathBuf, (env = "EXECD_TLS_CERT_FILE");
    /// PEM file of that certificate's private key [default: none]
    fixed tls_key_file: PathBuf, (env = "EXECD_TLS_KEY_FILE");
    /// Token that every request must carry, or sha256: and its hash in hexadecimal [default: none]
    live access_token: Secret = Secret::default(), (env = "EXECD_ACCESS_TOKEN");
    /// Bearer token that can read the metrics and nothing else [default: none]
    live metrics_token: Secret = Secret::default(), (env = "EXECD_METRICS_TOKEN");
    /// error, warn, info, debug, or a syslog number from 0 to 7 [default: info]
    live log_level: LogLevel = LogLevel::Info, (env = "EXECD_LOG_LEVEL");
    /// Form of log lines; auto is text at a terminal, and JSON elsewhere [default: auto]
    fixed log_format: LogFormat = LogFormat::Auto, (env = "EXECD_LOG_FORMAT");
    /// File to append logs to [default: standard output]
    fixed log_file: PathBuf, (env = "EXECD_LOG_FILE");
    /// How long replies in progress may take to finish after SIGTERM [default: 5s]
    live graceful_shutdown_timeout: Span = Span::seconds(5), (env = "EXECD_API_GRACE_SHUTDOWN");
    /// Whether output events keep their line endings [default: keep]
    live line_endings: LineEndings = LineEndings::Keep, (env = "EXECD_LINE_ENDINGS");
    /// Largest JSON request body [default: 16MiB]
    live max_body_bytes: Size = Size(16 << 20), (env = "EXECD_MAX_BODY_BYTES");
    /// Deepest nesting of arrays and objects in a JSON request body [default: 64]
    live max_json_depth: usize = 64, (env = "EXECD_MAX_JSON_DEPTH");
    /// Memory for all request bodies together; 0 is unlimited [default: 128MiB]
    live bodies_total_max_bytes: Size = Size(128 << 20), (env = "EXECD_BODIES_TOTAL_MAX_BYTES");
    /// Memory for all replies that wait for their clients to read them; 0 is unlimited [default: 128MiB]
    live streams_total_max_bytes: Size = Size(128 << 20), (env = "EXECD_STREAMS_TOTAL_MAX_BYTES");
    /// Output kept for all commands, background runs and terminals; 0 is unlimited [default: 256MiB]
    live logs_total_max_bytes: Size = Size(256 << 20), (env = "EXECD_LOGS_TOTAL_MAX_BYTES");
    /// Most open connections; past it, only /ping, /ready and DELETE are served [default: 8192]
    live max_connections: usize = 8192, (env = "EXECD_MAX_CONNECTIONS");
    /// Most connections that the relay holds for all sessions' networks together [default: 16384]
    live max_relayed_connections: usize = 16384, (env = "EXECD_MAX_RELAYED_CONNECTIONS");
    /// Most connections that the relay holds for one session's network [default: 512]
    live max_connections_per_session: usize = 512, (env = "EXECD_MAX_CONNECTIONS_PER_SESSION");
    /// Most file descriptors that the daemon may have open, at least 128 [default: the hard RLIMIT_NOFILE]
    live max_descriptors: usize, (env = "EXECD_MAX_DESCRIPTORS");
    /// How long a connection may be idle or take over a request's headers; 0 is unlimited [default: 2m]
    live header_timeout: Span = Span::seconds(120), (env = "EXECD_HEADER_TIMEOUT");

    /// File of variables that host commands and shell sessions get [default: envs, in the state directory]
    fixed envs_file: PathBuf, (env = "EXECD_ENVS");
    /// Most commands running at once on the host [default: 1024]
    live max_commands: usize = 1024, (env = "EXECD_MAX_COMMANDS");
    /// Most shell sessions, on the host and in sandboxes together [default: 1024]
    live max_shell_sessions: usize = 1024, (env = "EXECD_MAX_SHELL_SESSIONS");
    /// How long a finished command's status and log are kept [default: 24h]
    fixed command_retention: Span = Span::seconds(24 * 3600), (env = "EXECD_COMMAND_RETENTION");

    /// Back end that builds sandboxes [default: auto]
    fixed isolator: IsolatorChoice = IsolatorChoice::Auto, (env = "EXECD_ISOLATOR");
    /// The bubblewrap program [default: bwrap, on PATH]
    fixed bwrap_path: PathBuf = "bwrap".into(), (env = "EXECD_BWRAP_PATH");
    /// The shell that commands and sessions run [default: bash, or sh where there is none]
    fixed shell: PathBuf, (env = "EXECD_SHELL");
    /// Warm sandboxes kept for each kind of session in recent use; 0 turns the pool off [default: 4]
    live pool_size: usize = 4, (env = "EXECD_POOL_SIZE");
    /// Most live isolated sessions [default: 1024]
    live max_sessions: usize = 1024, (env = "EXECD_MAX_SESSIONS");
    /// Most ended sessions that are kept [default: 16384]
    live max_retained_sessions: usize = 16384, (env = "EXECD_MAX_RETAINED_SESSIONS");
    /// Most runs in progress in one session, and most commands or shell sessions in one sandbox [default: 64]
    live max_runs_per_session: usize = 64, (env = "EXECD_MAX_RUNS_PER_SESSION");
    /// Most runs in progress in all sessions together, with sandboxes' commands [default: 8192]
    live max_runs: usize = 8192, (env = "EXECD_MAX_RUNS");
    /// Most file requests in progress, on the host and in sessions together [default: 1024]
    live max_file_requests: usize = 1024, (env = "EXECD_MAX_FILE_REQUESTS");
    /// Most requests that wait for their turn in one session [default: 1024]
    live max_queued_per_session: usize = 1024, (env = "EXECD_MAX_QUEUED_PER_SESSION");
    /// Most checkpoints that one session keeps [default: 4096]
    live max_checkpoints: usize = 4096, (env = "EXECD_MAX_CHECKPOINTS");
    /// Memory for the saved shell state of all sessions and checkpoints; 0 is unlimited [default: 128MiB]
    live shell_state_total_max_bytes: Size = Size(128 << 20), (env = "EXECD_SHELL_STATE_TOTAL_MAX_BYTES");
    /// Most terminals, on the host and in sessions together [default: 1024]
    live max_terminals: usize = 1024, (env = "EXECD_MAX_TERMINALS");
    /// Directories that may hold workspaces [default: any]
    live allowed_workspaces: List<PathBuf>, (env = "EXECD_ALLOWED_WORKSPACES");
    /// Directories that may hold `binds` and `extra_writable` [default: /workspace,/mnt,/media,/data]
    live allowed_writable: List<PathBuf> = List(["/workspace", "/mnt", "/media", "/data"].map(Into::into).into()),
        (env = "EXECD_ALLOWED_WRITABLE", alias = "isolation-allowed-writable");
    /// Directories in which each session sees only its own workspaces [default: none]
    live tenant_roots: List<PathBuf> = List(Vec::new()), (env = "EXECD_TENANT_ROOTS");
    /// Whether a session on the host's root may have the container profile, and so take any uid [default: false]
    live allow_container_profile: bool = false, (env = "EXECD_ALLOW_CONTAINER_PROFILE");
    /// Memory limit of a session that names none [default: none]
    live session_memory: Size, (env = "EXECD_SESSION_MEMORY");
    /// Processor limit of a session that names none, such as 0.5 [default: none]
    live session_cpus: f64, (env = "EXECD_SESSION_CPUS");
    /// Limit on the processes and threads of a session that names none [default: none]
    live session_pids: u32, (env = "EXECD_SESSION_PIDS");
    /// What becomes of a sandbox whose resourceLimits this host cannot enforce [default: refuse]
    live unenforced_limits: UnenforcedLimits = UnenforcedLimits::Refuse, (env = "EXECD_UNENFORCED_LIMITS");
    /// How long the create of a sandbox waits for its image and its start, before it answers Pending [default: 25s]
    live create_wait: Span = Span::seconds(25), (env = "EXECD_CREATE_WAIT");
    /// A delegated cgroup v2 directory for the sessions' groups [default: the daemon's own cgroup]
    fixed cgroup_root: PathBuf, (env = "EXECD_CGROUP_ROOT");
    /// Whether to make a container's read-only cgroup writable, and clear its memory.oom.group [default: false]
    fixed claim_cgroup: bool = false, (env = "EXECD_CLAIM_CGROUP");
    /// System calls that sessions and hardened processes may not make; replaces the built-in list
    fixed seccomp_deny: List<String>, (env = "EXECD_SECCOMP_DENY");
    /// A compiled seccomp filter, loaded on top of the deny list if it exists [default: /etc/execd/seccomp.bpf]
    fixed seccomp_profile: PathBuf = crate::DEFAULT_SECCOMP_PROFILE.into(), (env = "EXECD_SECCOMP_PROFILE");
    /// Idle timeout of a session that names none; 0 is none [default: by request form]
    live idle_timeout: Span, (env = "EXECD_IDLE_TIMEOUT");
    /// Timeout of a run that names none; 0 is none [default: by request form]
    live run_timeout: Span, (env = "EXECD_RUN_TIMEOUT");

    /// State directory, which holds the layers [default: /var/lib/execd/isolation for root, else ~/.local/state/execd]
    fixed upper_root: PathBuf = default_upper_root(),
        (env = "EXECD_UPPER_ROOT", alias = "isolation-upper-root");
    /// Most that one session's layers may hold; 0 is unlimited [default: 8GiB]
    live upper_max_bytes: Size = Size(8 << 30),
        (env = "EXECD_UPPER_MAX_BYTES", alias = "isolation-upper-max-bytes");
    /// Size of all stored layers at which creating more is refused; 0 is unlimited [default: 64GiB]
    live upper_total_max_bytes: Size = Size(64 << 30), (env = "EXECD_UPPER_TOTAL_MAX_BYTES");
    /// Size of each private /tmp, /var/tmp, /dev/shm and home directory; 0 is half the memory [default: 8GiB]
    live scratch_max_bytes: Size = Size(8 << 30), (env = "EXECD_SCRATCH_MAX_BYTES");
    /// Largest diff, before compression; 0 is unlimited [default: 4GiB]
    live diff_max_bytes: Size = Size(4 << 30),
        (env = "EXECD_DIFF_MAX_BYTES", alias = "isolation-diff-max-bytes");
    /// How long a layer is retained where its session names no time [default: 1h]
    live retain: Span = Span::seconds(3600), (env = "EXECD_RETAIN");
    /// Whether sessions may commit [default: true]
    live allow_commit: bool = true, (env = "EXECD_ALLOW_COMMIT");
    /// Whether commit keeps setuid bits, security attributes and device nodes [default: false]
    live allow_privileged_commit: bool = false, (env = "EXECD_ALLOW_PRIVILEGED_COMMIT");
    /// How long a commit waits for work in progress [default: 10s]
    live commit_wait: Span = Span::seconds(10), (env = "EXECD_COMMIT_WAIT");
    /// How long a transfer may make no progress before it is cut off [default: 60s]
    live stall_timeout: Span = Span::seconds(60), (env = "EXECD_STALL_TIMEOUT");

    /// Size of the image store above which unused pulled images are evicted; 0 is unlimited [default: 128GiB]
    live images_max_bytes: Size = Size(128 << 30), (env = "EXECD_IMAGES_MAX_BYTES");
    /// Most bytes that one pull or load may unpack; 0 is unlimited [default: 128GiB]
    live max_image_bytes: Size = Size(128 << 30), (env = "EXECD_MAX_IMAGE_BYTES");
    /// Most files, directories and links that one pull or load may unpack [default: 10000000]
    live max_image_entries: usize = 10_000_000, (env = "EXECD_MAX_IMAGE_ENTRIES");

    /// Images that may be used, pulled and pushed, as whole references in which * is any text [default: any]
    live allowed_images: List<String>, (env = "EXECD_ALLOWED_IMAGES");
    /// Registries that the daemon may contact, besides mirrors, each as host or host:port [default: any]
    live allowed_registries: List<String>, (env = "EXECD_ALLOWED_REGISTRIES");
    /// Registries that may be reached over plain HTTP, besides those on loopback [default: none]
    live insecure_registries: List<String> = List(Vec::new()), (env = "EXECD_INSECURE_REGISTRIES");
    /// Mirrors that a pull tries first, each as registry=URL, or as a URL alone for Docker Hub [default: none]
    live registry_mirrors: List<String> = List(Vec::new()), (env = "EXECD_REGISTRY_MIRRORS");
    /// File of credentials for registries, in the form of Docker's config.json [default: Docker's own]
    fixed registry_auth_file: PathBuf, (env = "EXECD_REGISTRY_AUTH_FILE");
    /// PEM file of certificate authorities that are trusted for registries, besides the system's [default: none]
    fixed registry_ca_file: PathBuf, (env = "EXECD_REGISTRY_CA_FILE");
    /// Most layers on their way to or from registries at once, and most loads; the others wait [default: 8]
    fixed max_layer_transfers: usize = 8, (env = "EXECD_MAX_LAYER_TRANSFERS");
    /// Most pulls, pushes, loads and saves in progress [default: 1024]
    live max_image_transfers: usize = 1024, (env = "EXECD_MAX_IMAGE_TRANSFERS");

    /// Run as the container's init, with the arguments after `--` as its entrypoint [default: false]
    fixed init: bool = false, (env = "EXECD_INIT");
    /// How long init waits between SIGTERM and SIGKILL [default: 10s]
    fixed init_grace: Span = Span::seconds(10), (env = "EXECD_INIT_GRACE");
    /// Whether the API, the hooks and the entrypoint wait for POST /internal/init, which needs no token [default: false]
    fixed runtime_init: bool = false, (env = "EXECD_RUNTIME_INIT");
    /// Whether POST /internal/init needs the token in force even under runtime_init [default: false]
    fixed init_auth: bool = false, (env = "EXECD_INIT_AUTH");
    /// Whether host processes lose their capabilities and get the seccomp deny list [default: false]
    fixed hardening: bool = false, (env = "EXECD_HARDENING");
    /// Capabilities that host processes keep under hardening [default: none]
    fixed keep_capabilities: List<String> = List(Vec::new()), (env = "EXECD_KEEP_CAPABILITIES");
    /// Whether Landlock confines host processes to a list of paths [default: false]
    fixed landlock: bool = false, (env = "EXECD_LANDLOCK");
    /// More paths that Landlock lets them write [default: none]
    fixed landlock_extra_writable: List<PathBuf> = List(Vec::new()), (env = "EXECD_LANDLOCK_EXTRA_WRITABLE");
    /// More paths that Landlock lets them read and run [default: none]
    fixed landlock_extra_readable: List<PathBuf> = List(Vec::new()), (env = "EXECD_LANDLOCK_EXTRA_READABLE");
    /// Make clone3 look missing, for runtimes on which it fails in another way [default: false]
    fixed clone3_compat: bool = false, (env = "EXECD_CLONE3_COMPAT");
    /// Whether to record exec, connect and privilege events with eBPF [default: false]
    fixed audit: bool = false, (env = "EXECD_AUDIT");
    /// Kinds of event that the audit records [default: exec,connect,privilege]
    fixed audit_observe: List<String> = List(Vec::new()), (env = "EXECD_AUDIT_OBSERVE");
    /// File that the audit appends to, and rotates [default: /var/log/opensandbox/ebpf-audit.jsonl]
    fixed audit_file: PathBuf = "/var/log/opensandbox/ebpf-audit.jsonl".into(), (env = "EXECD_AUDIT_FILE");

    /// URL of an OTLP/HTTP collector, to which /v1/metrics is added [default: no export]
    fixed otlp_endpoint: String, (env = "OTEL_EXPORTER_OTLP_ENDPOINT");
    /// Whole URL to export metrics to, in place of otlp_endpoint [default: none]
    fixed otlp_metrics_endpoint: String, (env = "OTEL_EXPORTER_OTLP_METRICS_ENDPOINT");
    /// Headers of each export, as name=value,name=value [default: none]
    fixed otlp_headers: Secret = Secret::default(), (env = "OTEL_EXPORTER_OTLP_HEADERS");
    /// Headers of each export, in place of otlp_headers [default: none]
    fixed otlp_metrics_headers: Secret = Secret::default(), (env = "OTEL_EXPORTER_OTLP_METRICS_HEADERS");
    /// PEM file of certificate authorities that are trusted for the collector, besides the system's [default: none]
    fixed otlp_ca_file: PathBuf, (env = "OTEL_EXPORTER_OTLP_CERTIFICATE");
    /// Milliseconds between exports, at least 100 [default: 60000]
    fixed otlp_interval_ms: u32 = 60_000, (env = "OTEL_METRIC_EXPORT_INTERVAL");
    /// Attributes of every exported point, each as name=value [default: none]
    fixed otlp_attributes: List<String> = List(Vec::new()), (env = "OPENSANDBOX_EXECD_METRICS_EXTRA_ATTRS");

    /// URL of the Jupyter server
    fixed jupyter_host: String, (env = "JUPYTER_HOST");
    /// Token of the Jupyter server
    fixed jupyter_token: Secret = Secret::default(), (env = "JUPYTER_TOKEN");
    /// PEM file of certificate authorities that are trusted for Jupyter, besides the system's [default: none]
    fixed jupyter_ca_file: PathBuf, (env = "EXECD_JUPYTER_CA_FILE");
    /// Accepted for compatibility; nothing is polled
    fixed jupyter_idle_poll_interval: Span, (env = "EXECD_JUPYTER_IDLE_POLL_INTERVAL");
    /// How long creating a context waits for Jupyter to come up [default: 20s]
    live jupyter_wait: Span = Span::seconds(20), (env = "EXECD_JUPYTER_WAIT");
    /// Most code contexts [default: 256]
    live max_contexts: usize = 256, (env = "EXECD_MAX_CONTEXTS");
    /// Most SQL calls in progress at once [default: 64]
    live max_sql_calls: usize = 64, (env = "EXECD_MAX_SQL_CALLS");
    /// Largest rich result of a cell, or table of an SQL statement; 0 is unlimited [default: 32MiB]
    live max_result_bytes: Size = Size(32 << 20), (env = "EXECD_MAX_RESULT_BYTES");
    /// Database of the `sql` language [default: mysql://root@127.0.0.1:3306/sandbox]
    fixed sql_url: Secret = String::from(DEFAULT_SQL_URL).into(), (env = "EXECD_SQL_URL");
}

impl Default for Settings {
    fn default() -> Self {
        Overrides::default().or_defaults()
    }
}

fn variable(name: &str) -> Option<PathBuf> {
    std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from)
}

fn default_host() -> IpAddr {
    // The control plane sets this, passes no flags, and connects from outside.
    if variable("OPENSANDBOX_ID").is_some() { Ipv4Addr::UNSPECIFIED } else { Ipv4Addr::LOCALHOST }.into()
}

fn default_upper_root() -> PathBuf {
    let user_state = variable("XDG_STATE_HOME").or_else(|| Some(variable("HOME")?.join(".local/state")));
    match user_state {
        Some(state) if !rustix::process::geteuid().is_root() => state.join("execd"),
        _ => "/var/lib/execd/isolation".into(),
    }
}
