# Scrapes every pod of kubernetes/execd.yaml, found through its headless Service.
scrape_configs:
  - job_name: execd
    metrics_path: /metrics/prometheus
    authorization:
      # Mount the Secret `execd` here. Whoever holds this token can also run code.
      credentials_file: /etc/prometheus/execd/token
    dns_sd_configs:
      - names: [_http._tcp.execd.default.svc.cluster.local]
