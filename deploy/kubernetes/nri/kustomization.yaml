# For the DaemonSet under GPU Operator's NRI plugin, which must allow this namespace.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - target: {kind: DaemonSet, name: fr-agent}
    patch: |
      - {op: remove, path: /spec/template/spec/runtimeClassName}
      - op: add
        path: /spec/template/metadata/annotations
        value: {nvidia.cdi.k8s.io/container.fr-agent: management.nvidia.com/gpu=all}
