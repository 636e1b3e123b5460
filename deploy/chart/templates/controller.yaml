apiVersion: apps/v1
kind: Deployment
metadata:
  name: penstock-controller
  namespace: {{ .Release.Namespace }}
  labels: {{- include "penstock.labels" "controller" | nindent 4 }}
spec:
  replicas: {{ .Values.controller.replicas }}
  selector:
    matchLabels: {{- include "penstock.labels" "controller" | nindent 6 }}
  template:
    metadata:
      labels: {{- include "penstock.labels" "controller" | nindent 8 }}
      {{- with .Values.controller.podAnnotations }}
      annotations: {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      serviceAccountName: penstock-controller
      priorityClassName: system-cluster-critical
      # It looks up no name but `apiServer.host`, for which the cluster's own DNS may be too late.
      dnsPolicy: Default
      enableServiceLinks: false
      {{- include "penstock.placement" (list . .Values.controller) | nindent 6 }}
      affinity:
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                labelSelector:
                  matchLabels: {{- include "penstock.labels" "controller" | nindent 20 }}
      containers:
        - name: controller
          {{- include "penstock.image" . | nindent 10 }}
          args:
            - controller
            - --metrics-addr={{ .Values.listenAddress }}:7682
            - --webhook-addr={{ .Values.listenAddress }}:7683
            - --membership-port={{ .Values.ports.membership }}
            - --default-class={{ .Values.defaultClass }}
            {{- range .Values.controller.extraArgs }}
            - {{ . | quote }}
            {{- end }}
          {{- if .Values.apiServer.host }}
          env: {{- include "penstock.apiServer" . | nindent 12 }}
          {{- end }}
          ports:
            - {name: metrics, containerPort: 7682}
            - {name: webhook, containerPort: 7683}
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
          resources: {{- toYaml .Values.controller.resources | nindent 12 }}
          securityContext: {{- include "penstock.unprivileged" . | nindent 12 }}
          terminationMessagePolicy: FallbackToLogsOnError
