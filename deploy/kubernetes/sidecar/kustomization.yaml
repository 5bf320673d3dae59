apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../example-job]
components: [../hook]
patches:
  - path: sidecar.yaml
    target: {kind: Job}
