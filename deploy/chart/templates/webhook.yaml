apiVersion: v1
kind: Service
metadata:
  name: penstock-webhook
  namespace: {{ .Release.Namespace }}
  labels: {{- include "penstock.labels" "controller" | nindent 4 }}
spec:
  selector: {{- include "penstock.labels" "controller" | nindent 4 }}
  ports:
    - {name: https, port: 443, targetPort: 7683}
---
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  name: penstock
  labels: {{- include "penstock.labels" "controller" | nindent 4 }}
webhooks:
  - name: readiness-gate.penstock.dev
    admissionReviewVersions: [v1]
    # The controller adds the caBundle.
    clientConfig:
      service:
        name: penstock-webhook
        namespace: {{ .Release.Namespace }}
        path: /inject
    rules:
      - apiGroups: [""]
        apiVersions: [v1]
        resources: [pods]
        operations: [CREATE]
    namespaceSelector:
      matchLabels:
        loadbalancer.oci.oraclecloud.com/pod-readiness-gate-inject: enabled
      # Penstock's own pods must never wait for Penstock.
      matchExpressions:
        - key: kubernetes.io/metadata.name
          operator: NotIn
          values: [{{ .Release.Namespace | quote }}]
    # Without the controller, a pod gets no gate, rather than not being created.
    failurePolicy: Ignore
    timeoutSeconds: 3
    sideEffects: None
