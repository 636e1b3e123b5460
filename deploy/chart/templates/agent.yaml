{{- $sidecar := .Values.bgp.sidecar }}
{{- $annotations := .Values.agent.podAnnotations }}
{{- if and $sidecar.enabled (not $sidecar.configSecret) }}
{{- /* As part of the pod, a change to it rolls out one node at a time. */}}
{{- $annotations = merge (dict "penstock.dev/bird.conf" (include "penstock.birdConf" .)) $annotations }}
{{- end -}}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: penstock-agent
  namespace: {{ .Release.Namespace }}
  labels: {{- include "penstock.labels" "agent" | nindent 4 }}
spec:
  updateStrategy:
    type: RollingUpdate
    # A node has room for one agent. Its programs go on forwarding between the two.
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  selector:
    matchLabels: {{- include "penstock.labels" "agent" | nindent 6 }}
  template:
    metadata:
      labels: {{- include "penstock.labels" "agent" | nindent 8 }}
      {{- with $annotations }}
      annotations: {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      serviceAccountName: penstock-agent
      priorityClassName: system-node-critical
      hostNetwork: true
      # A Service named `penstock` would otherwise set variables that are taken for flags.
      enableServiceLinks: false
      {{- include "penstock.placement" (list . .Values.agent) | nindent 6 }}
      containers:
        - name: agent
          {{- include "penstock.image" . | nindent 10 }}
          args:
            - agent
            - --in-cluster
            - --key-file=/etc/penstock/key
            - --metrics-addr={{ .Values.listenAddress }}:{{ .Values.ports.metrics }}
            - --tunnel-port={{ .Values.ports.tunnel }}
            - --membership-port={{ .Values.ports.membership }}
            - --attach={{ .Values.agent.attach }}
            {{- range .Values.agent.interfaces }}
            - --interface={{ . }}
            {{- end }}
            {{- range .Values.agent.extraArgs }}
            - {{ . | quote }}
            {{- end }}
          env:
            - name: PENSTOCK_NODE_NAME
              valueFrom:
                fieldRef: {fieldPath: spec.nodeName}
            - {name: PENSTOCK_ROUTE_TABLE, value: {{ .Values.bgp.routeTable | int64 | quote }}}
            {{- if .Values.apiServer.host }}
            {{- include "penstock.apiServer" . | nindent 12 }}
            {{- end }}
          ports:
            - {name: metrics, containerPort: {{ .Values.ports.metrics }}}
          startupProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 1
            failureThreshold: 120
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 2
            timeoutSeconds: 5
          resources: {{- toYaml .Values.agent.resources | nindent 12 }}
          securityContext: {{- include "penstock.capable" . | nindent 12 }}
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - {name: bpffs, mountPath: /sys/fs/bpf}
            - {name: state, mountPath: /var/lib/penstock}
            - {name: key, mountPath: /etc/penstock, readOnly: true}
        {{- if $sidecar.enabled }}
        {{- include "penstock.birdContainer" $sidecar | nindent 8 }}
        {{- end }}
      volumes:
        - name: bpffs
          hostPath: {path: {{ .Values.agent.bpffs | quote }}, type: Directory}
        - name: state
          hostPath: {path: {{ .Values.agent.stateDir | quote }}, type: DirectoryOrCreate}
        - name: key
          secret:
            secretName: penstock-key
            defaultMode: 0400
            # Naming the item makes the kubelet wait until the controller has written it.
            items:
              - {key: key, path: key}
        {{- if $sidecar.enabled }}
        {{- include "penstock.birdVolumes" $sidecar | nindent 8 }}
        {{- end }}
