apiVersion: v1
kind: ServiceAccount
metadata:
  name: penstock-controller
  namespace: {{ .Release.Namespace }}
  labels: {{- include "penstock.labels" "controller" | nindent 4 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: penstock-controller
  labels: {{- include "penstock.labels" "controller" | nindent 4 }}
rules:
  - apiGroups: [""]
    resources: [services]
    verbs: [get, list, watch, patch]
  - apiGroups: [""]
    resources: [nodes, pods]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [services/status, pods/status]
    verbs: [patch]
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
  - apiGroups: [penstock.dev]
    resources: [securitygroups]
    verbs: [list, watch]
  - apiGroups: [penstock.dev]
    resources: [addresspools]
    verbs: [get, list, watch]
  - apiGroups: [penstock.dev]
    resources: [addresspools/status]
    verbs: [patch]
  - apiGroups: [penstock.dev]
    resources: [addressreservations]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingwebhookconfigurations]
    resourceNames: [penstock]
    verbs: [get, list, watch, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: penstock-controller
  labels: {{- include "penstock.labels" "controller" | nindent 4 }}
{{ include "penstock.grant" (list . "controller" "ClusterRole") }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: penstock-controller
  namespace: {{ .Release.Namespace }}
  labels: {{- include "penstock.labels" "controller" | nindent 4 }}
rules:
  # `create` cannot be limited to a name.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [penstock]
    verbs: [get, list, watch, patch]
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [penstock-key, penstock-webhook]
    verbs: [get, list, watch, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: penstock-controller
  namespace: {{ .Release.Namespace }}
  labels: {{- include "penstock.labels" "controller" | nindent 4 }}
{{ include "penstock.grant" (list . "controller" "Role") }}
