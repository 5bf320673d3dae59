apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../example-job]
components: [../hook]
patches:
  - path: node-socket.yaml
    target: {kind: Job}
