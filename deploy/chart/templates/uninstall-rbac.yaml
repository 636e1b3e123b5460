apiVersion: v1
kind: ServiceAccount
metadata:
  name: penstock-uninstall
  namespace: {{ .Release.Namespace }}
  labels: {{- include "penstock.labels" "uninstall" | nindent 4 }}
  annotations: {{- include "penstock.uninstallStep" 1 | nindent 4 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: penstock-uninstall
  labels: {{- include "penstock.labels" "uninstall" | nindent 4 }}
  annotations: {{- include "penstock.uninstallStep" 1 | nindent 4 }}
rules:
  - apiGroups: [""]
    resources: [services]
    verbs: [list, patch]
  - apiGroups: [""]
    resources: [pods]
    verbs: [list]
  - apiGroups: [""]
    resources: [services/status, pods/status]
    verbs: [patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: penstock-uninstall
  labels: {{- include "penstock.labels" "uninstall" | nindent 4 }}
  annotations: {{- include "penstock.uninstallStep" 1 | nindent 4 }}
{{ include "penstock.grant" (list . "uninstall" "ClusterRole") }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: penstock-uninstall
  namespace: {{ .Release.Namespace }}
  labels: {{- include "penstock.labels" "uninstall" | nindent 4 }}
  annotations: {{- include "penstock.uninstallStep" 1 | nindent 4 }}
rules:
  # `create` cannot be limited to a name.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [penstock]
    verbs: [get, list, watch, patch, delete]
  - apiGroups: [apps]
    resources: [daemonsets]
    resourceNames: [penstock-cleanup]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: penstock-uninstall
  namespace: {{ .Release.Namespace }}
  labels: {{- include "penstock.labels" "uninstall" | nindent 4 }}
  annotations: {{- include "penstock.uninstallStep" 1 | nindent 4 }}
{{ include "penstock.grant" (list . "uninstall" "Role") }}
