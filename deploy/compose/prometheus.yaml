global:
  scrape_interval: 5s
  evaluation_interval: 5s

rule_files:
  - rules.yaml

scrape_configs:
  - job_name: fr-agent
    static_configs:
      - targets: ["fr-agent:9477"]
