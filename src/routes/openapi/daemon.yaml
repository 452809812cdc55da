paths:
  /ping:
    get:
      operationId: ping
      summary: Check that the daemon answers
      responses: {200: It does}
  /openapi.json:
    get:
      operationId: describeApi
      summary: Get this description
      responses:
        200: {description: An OpenAPI document, content: {application/json: {schema: {type: object}}}}
  /v1/isolated/capabilities:
    get:
      operationId: getCapabilities
      summary: Learn what works on this host
      responses: {200: [Capabilities, What the probes at start-up found]}
  /v1/sandboxes/{sandbox_id}/endpoints/{port}:
    get:
      operationId: getEndpoint
      summary: Point an SDK at this daemon, with no control plane
      responses:
        200: [Endpoint, "The daemon's address for port 44772, and its proxy's for any other"]
        400: There is no Host header
        404: The sandbox is not `local`, or the port is no port
  /metrics:
    get:
      operationId: getHostMetrics
      summary: Get the host's CPU and memory use
      security: &scrapers [{token: []}, {apiKey: []}, {bearer: []}, {}]
      responses:
        200:
          description: The latest sample, or the Prometheus metrics if `Accept` prefers text
          content: {application/json: {schema: {$ref: HostMetrics}}, text/plain: {schema: {type: string}}}
        500: /proc cannot be read
  /metrics/prometheus:
    get:
      operationId: scrapeMetrics
      summary: Get the daemon's own metrics
      security: *scrapers
      responses:
        200: {description: Prometheus's text format, content: {text/plain: {schema: {type: string}}}}
  /metrics/watch:
    get:
      operationId: watchHostMetrics
      summary: Follow the host's CPU and memory use
      parameters: [sse]
      responses:
        200: [events, HostMetrics, One sample every second]
        400: A parameter is malformed
        500: /proc cannot be read
  /proxy/{port}/{rest}:
    get:
      operationId: proxyGet
      summary: &proxy Pass a request to a server on loopback
      description: Any method is passed on. Bodies are streamed, and upgrades are tunnelled.
      responses: &proxied
        400:
          description: The server's reply, or plain text if the port is no port
          content: &anything {"*/*": {}}
        401: {description: "The server's reply, or the access token is missing or wrong", content: *anything}
        403: {description: "The server's reply, or the daemon refuses the caller", content: *anything}
        429: {description: "The server's reply, or a limit is reached", content: *anything}
        502: {description: "The server's reply, or plain text if it gave none", content: *anything}
        508: {description: "The server's reply, or plain text after 8 hops", content: *anything}
        default: {description: The server's reply, content: *anything}
    head: {operationId: proxyHead, summary: *proxy, responses: *proxied}
    post: {operationId: proxyPost, summary: *proxy, responses: *proxied}
    put: {operationId: proxyPut, summary: *proxy, responses: *proxied}
    patch: {operationId: proxyPatch, summary: *proxy, responses: *proxied}
    delete: {operationId: proxyDelete, summary: *proxy, responses: *proxied}
    options: {operationId: proxyOptions, summary: *proxy, responses: *proxied}
    trace: {operationId: proxyTrace, summary: *proxy, responses: *proxied}

parameters:
  sandbox_id: {name: sandbox_id, in: path, required: true, schema: {enum: [local]}}
  port: {name: port, in: path, required: true, schema: {type: integer, minimum: 0, maximum: 65535}}
  rest:
    name: rest
    in: path
    required: true
    description: The server's own path, which may be empty or hold slashes
    schema: {type: string}

schemas:
  Endpoint:
    type: object
    required: [endpoint, headers]
    properties:
      endpoint: {type: string, description: A URL without its scheme}
      headers: {type: object, additionalProperties: {type: string}, description: To send with each request}
  HostMetrics:
    type: object
    required: [cpu_count, cpu_used_pct, mem_total_mib, mem_used_mib, timestamp]
    properties:
      cpu_count: {$ref: Count}
      cpu_used_pct: {type: number, minimum: 0, maximum: 100}
      mem_total_mib: {type: number}
      mem_used_mib: {type: number}
      timestamp: {type: integer, description: Unix milliseconds}
  Protection:
    type: object
    required: [state]
    properties:
      state: {enum: [active, degraded, unsupported, disabled]}
      message: {type: string, description: Why it is not active}
  Capabilities:
    type: object
    required: [available, profiles, diff_supported, commit_supported, persist, limits, session_guard, hardening]
    properties:
      available: {type: boolean, description: Whether any isolated session can be made}
      message: {type: string, description: The cause of whatever does not work}
      isolator: {type: string}
      version: {type: string, description: The isolator's}
      profiles: {type: array, items: {$ref: Profile}}
      setpriv_available: {type: boolean}
      userns_available: {type: boolean}
      setpriv_net_available: {type: boolean, description: Whether a private network works in that mode}
      userns_net_available: {type: boolean, description: Whether a private network works in that mode}
      identity_switch_available: {type: boolean, description: Whether `setpriv` takes other users' ids}
      overlay_available: {type: boolean}
      share_net_overridable: {type: boolean}
      diff_supported: {type: boolean}
      commit_supported: {type: boolean}
      commit_strategies: {$ref: Strings}
      changes_supported: {type: boolean}
      patch_supported: {type: boolean}
      reset_supported: {type: boolean}
      checkpoint_supported: {type: boolean}
      fork_supported: {type: boolean}
      watch_supported: {type: boolean}
      one_shot_supported: {type: boolean, description: Whether `POST /v1/isolated/run` works}
      max_checkpoints: {$ref: Count}
      allowed_workspaces: {$ref: Strings}
      allowed_extra_writable_prefixes: {$ref: Strings}
      seccomp_profile_sha256: {type: string, description: Empty if no filter file is loaded}
      persist:
        type: object
        required: [available]
        properties:
          available: {type: boolean}
          message: {type: string}
          max_size_bytes_default: {$ref: Count}
          max_size_bytes_limit: {$ref: Count}
          retain_seconds_default: {$ref: Count}
      limits:
        description: Which of them can be enforced
        type: object
        properties: {memory_bytes: {type: boolean}, cpus: {type: boolean}, pids: {type: boolean}}
      session_guard: {$ref: Protection, description: Whether sessions are kept from calling the daemon}
      hardening:
        description: The confinement of processes on the host
        type: object
        properties:
          init_mode: {enum: [none, pid1, subreaper]}
          signal_shield: {type: boolean}
          cap_drop: {$ref: Protection}
          seccomp: {$ref: Protection}
          landlock: {$ref: Protection}
          ebpf: {$ref: Protection}
