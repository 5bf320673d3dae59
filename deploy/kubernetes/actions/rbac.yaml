apiVersion: v1
kind: ServiceAccount
metadata:
  name: fr-agent
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: fr-agent
rules:
  # It lists Events to count the nodes that other daemons have taken out.
  - {apiGroups: [events.k8s.io], resources: [events], verbs: [create, list]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: fr-agent
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: fr-agent}
subjects:
  - {kind: ServiceAccount, name: fr-agent}
