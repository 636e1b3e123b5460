{{/* Names are fixed: two releases would fight over the same nodes. */}}

{{/* The labels of a component, which also select its pods. */}}
{{- define "penstock.labels" -}}
app.kubernetes.io/name: penstock
app.kubernetes.io/component: {{ . }}
{{- end }}

{{- define "penstock.image" -}}
image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end }}

{{/* Where a pod runs, and how it gets its image. Takes the root, and a component's values. */}}
{{- define "penstock.placement" -}}
{{- $root := index . 0 }}
{{- $component := index . 1 -}}
nodeSelector: {{- toYaml $component.nodeSelector | nindent 2 }}
tolerations: {{- toYaml $component.tolerations | nindent 2 }}
{{- with $root.Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ . | quote }}
  {{- end }}
{{- end }}
{{- end }}

{{/* Entries of `env`. */}}
{{- define "penstock.apiServer" -}}
- name: KUBERNETES_SERVICE_HOST
  value: {{ .Values.apiServer.host | quote }}
- name: KUBERNETES_SERVICE_PORT
  value: {{ .Values.apiServer.port | quote }}
{{- end }}

{{- define "penstock.unprivileged" -}}
runAsNonRoot: true
runAsUser: 65532
runAsGroup: 65532
allowPrivilegeEscalation: false
readOnlyRootFilesystem: true
capabilities:
  drop: [ALL]
seccompProfile:
  type: RuntimeDefault
{{- end }}

{{/* For what attaches and removes the programs. Only root is given added capabilities. */}}
{{- define "penstock.capable" -}}
runAsUser: 0
allowPrivilegeEscalation: false
readOnlyRootFilesystem: true
capabilities:
  drop: [ALL]
  add: [NET_ADMIN, NET_RAW, BPF, PERFMON]
seccompProfile:
  type: RuntimeDefault
# The runtimes' own AppArmor and SELinux rules forbid pinning below /sys/fs/bpf.
appArmorProfile:
  type: Unconfined
seLinuxOptions:
  type: spc_t
{{- end }}

{{/* Gives a component's account its role. Takes the root, the component, and Role or ClusterRole. */}}
{{- define "penstock.grant" -}}
{{- $name := printf "penstock-%s" (index . 1) -}}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: {{ index . 2 }}
  name: {{ $name }}
subjects:
  - kind: ServiceAccount
    name: {{ $name }}
    namespace: {{ (index . 0).Release.Namespace }}
{{- end }}

{{/* Annotations that make an object a step of `helm uninstall`. Takes the step's number. */}}
{{- define "penstock.uninstallStep" -}}
helm.sh/hook: post-delete
helm.sh/hook-weight: {{ . | quote }}
helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
{{- end }}
