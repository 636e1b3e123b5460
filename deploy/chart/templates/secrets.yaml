# The controller fills these. They name no data, so an upgrade leaves theirs alone.
apiVersion: v1
kind: Secret
metadata:
  name: penstock-key
  namespace: {{ .Release.Namespace }}
  labels: {{- include "penstock.labels" "controller" | nindent 4 }}
type: Opaque
---
apiVersion: v1
kind: Secret
metadata:
  name: penstock-webhook
  namespace: {{ .Release.Namespace }}
  labels: {{- include "penstock.labels" "controller" | nindent 4 }}
type: Opaque
