# Scrapes every pod of kubernetes/execd.yaml, found through its headless Service.
scrape_configs:
  - job_name: execd
    metrics_path: /metrics/prometheus
    authorization:
      # Mount only this key of the Secret `execd`: its other one can run code.
      credentials_file: /etc/prometheus/execd/metrics-token
    dns_sd_configs:
      - names: [_http._tcp.execd.default.svc.cluster.local]
