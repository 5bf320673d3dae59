apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: fr-agent
spec:
  selector:
    matchExpressions:
      - {key: fr-agent, operator: Exists}
  podMetricsEndpoints:
    # Short, because a sidecar ends soon after its trainer crashes.
    - {port: fr-metrics, interval: 5s}
