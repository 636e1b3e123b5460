# Removes the programs, routes and files from each node, once its agent has ended.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: penstock-cleanup
  namespace: {{ .Release.Namespace }}
  labels: {{- include "penstock.labels" "cleanup" | nindent 4 }}
  annotations: {{- include "penstock.uninstallStep" 2 | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "penstock.labels" "cleanup" | nindent 6 }}
  template:
    metadata:
      labels: {{- include "penstock.labels" "cleanup" | nindent 8 }}
    spec:
      automountServiceAccountToken: false
      priorityClassName: system-node-critical
      hostNetwork: true
      enableServiceLinks: false
      {{- include "penstock.placement" (list . .Values.agent) | nindent 6 }}
      initContainers:
        - name: cleanup
          {{- include "penstock.image" . | nindent 10 }}
          args: [cleanup, --wait=2m, {{ printf "--state-dir=/host/%s" (base .Values.agent.stateDir) | quote }}]
          resources:
            requests: {cpu: 10m, memory: 16Mi}
          securityContext: {{- include "penstock.capable" . | nindent 12 }}
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - {name: bpffs, mountPath: /sys/fs/bpf}
            - {name: above-state, mountPath: /host}
      # A DaemonSet's pod cannot finish. That this one runs says that the node is clean.
      containers:
        - name: done
          {{- include "penstock.image" . | nindent 10 }}
          args: [pause]
          securityContext: {{- include "penstock.unprivileged" . | nindent 12 }}
      volumes:
        - name: bpffs
          hostPath: {path: {{ .Values.agent.bpffs | quote }}, type: Directory}
        # A mount point could not be removed.
        - name: above-state
          hostPath: {path: {{ dir .Values.agent.stateDir | quote }}, type: Directory}
---
# Lets go of Services and pods, and waits for the DaemonSet above.
apiVersion: batch/v1
kind: Job
metadata:
  name: penstock-uninstall
  namespace: {{ .Release.Namespace }}
  labels: {{- include "penstock.labels" "uninstall" | nindent 4 }}
  annotations: {{- include "penstock.uninstallStep" 3 | nindent 4 }}
spec:
  backoffLimit: 3
  template:
    metadata:
      labels: {{- include "penstock.labels" "uninstall" | nindent 8 }}
    spec:
      serviceAccountName: penstock-uninstall
      restartPolicy: Never
      dnsPolicy: Default
      enableServiceLinks: false
      {{- include "penstock.placement" (list . .Values.controller) | nindent 6 }}
      containers:
        - name: uninstall
          {{- include "penstock.image" . | nindent 10 }}
          args:
            - uninstall
            - --default-class={{ .Values.defaultClass }}
            - --await-cleanup={{ .Values.uninstall.timeout }}
          {{- if .Values.apiServer.host }}
          env: {{- include "penstock.apiServer" . | nindent 12 }}
          {{- end }}
          resources: {{- toYaml .Values.controller.resources | nindent 12 }}
          securityContext: {{- include "penstock.unprivileged" . | nindent 12 }}
          terminationMessagePolicy: FallbackToLogsOnError
