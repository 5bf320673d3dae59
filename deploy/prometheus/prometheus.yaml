# An example for two nodes and `watch`. Start each with --metrics-address 0.0.0.0:9477.
global:
  scrape_interval: 5s

rule_files:
  - rules.yaml

alerting:
  alertmanagers:
    - static_configs:
        - targets: ["localhost:9093"]

scrape_configs:
  - job_name: fr-agent
    static_configs:
      - targets: ["node1:9477", "node2:9477"]
  - job_name: fr-agent-watch
    static_configs:
      - targets: ["head:9477"]
