apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: fr-agent
spec:
  template:
    spec:
      serviceAccountName: fr-agent
      automountServiceAccountToken: true
      containers:
        - name: fr-agent
          env:
            - {name: FR_AGENT_ACT, value: "event,condition"}
