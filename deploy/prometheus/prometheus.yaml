# An example for two nodes. Start each daemon with --metrics-address 0.0.0.0:9477.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - rules.yaml

scrape_configs:
  - job_name: fr-agent
    static_configs:
      - targets: ["node1:9477", "node2:9477"]
