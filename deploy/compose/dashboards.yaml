apiVersion: 1
providers:
  - name: fr-agent
    type: file
    options:
      path: /etc/grafana/dashboards
