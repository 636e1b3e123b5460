# The agent only reads.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: penstock-agent
  namespace: {{ .Release.Namespace }}
  labels: {{- include "penstock.labels" "agent" | nindent 4 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: penstock-agent
  labels: {{- include "penstock.labels" "agent" | nindent 4 }}
rules:
  - apiGroups: [""]
    resources: [services, nodes]
    verbs: [list, watch]
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [list, watch]
  - apiGroups: [penstock.dev]
    resources: [addresspools, addressreservations, securitygroups]
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: penstock-agent
  labels: {{- include "penstock.labels" "agent" | nindent 4 }}
{{ include "penstock.grant" (list . "agent" "ClusterRole") }}
