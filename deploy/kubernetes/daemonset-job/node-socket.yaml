apiVersion: batch/v1
kind: Job
metadata:
  name: any
spec:
  template:
    spec:
      volumes:
        - name: fr-agent-socket
          # Created if need be, so that training starts on a node without the daemon.
          hostPath: {path: /run/fr-agent, type: DirectoryOrCreate}
