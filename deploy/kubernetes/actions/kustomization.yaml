# Lets the DaemonSet put Events on pods, and report a node's fault to node-problem-detector.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: fr-agent # a ClusterRoleBinding needs one; yours replaces it
resources: [../daemonset, rbac.yaml]
configMapGenerator:
  - name: fr-agent-node-problem
    files: [check.sh, monitor.json]
    options: {disableNameSuffixHash: true}
patches:
  - path: act.yaml
