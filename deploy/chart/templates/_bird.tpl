{{/* deploy/bgp/bird.conf, with the values' numbers and routers. A test keeps the two alike. */}}
{{- define "penstock.birdConf" -}}
log stderr all;

protocol device {}

template kernel penstock {
  kernel table {{ .Values.bgp.routeTable | int64 }};
  learn;
}
protocol kernel vips4 from penstock { ipv4 { import where krt_source = 113; export none; }; }
protocol kernel vips6 from penstock { ipv6 { import where krt_source = 113; export none; }; }

protocol bfd {
  interface "*" { interval 100 ms; multiplier 3; };
}

filter metric_as_med {
  bgp_med = krt_metric;
  accept;
}
template bgp routers {
  local as {{ .Values.bgp.sidecar.asn | int64 }};
  bfd on;
  connect delay time 1;
  connect retry time 5;
  error wait time 1, 10;
}
{{- range required "bgp.sidecar.routers must name a router" (.Values.bgp.sidecar.routers | default nil) }}
protocol bgp from routers {
  neighbor {{ .address }} as {{ .asn | int64 }};
  {{ contains ":" .address | ternary "ipv6" "ipv4" }} { import none; export filter metric_as_med; next hop self; };
}
{{- end }}
{{- end }}

{{/* An entry of the agent's `containers`. */}}
{{- define "penstock.birdContainer" -}}
- name: bird
  image: {{ required "bgp.sidecar.image must name an image with BIRD 2" .image | quote }}
  command: [{{ .program | quote }}, -f, -c, /etc/bird/bird.conf, -s, /run/bird/bird.ctl]
  resources: {{- toYaml .resources | nindent 4 }}
  securityContext:
    runAsUser: 0
    allowPrivilegeEscalation: false
    readOnlyRootFilesystem: true
    capabilities:
      drop: [ALL]
      add: [NET_ADMIN, NET_BIND_SERVICE, NET_RAW]
    seccompProfile:
      type: RuntimeDefault
  terminationMessagePolicy: FallbackToLogsOnError
  volumeMounts:
    - {name: bird-config, mountPath: /etc/bird, readOnly: true}
    - {name: bird-socket, mountPath: /run/bird}
{{- end }}

{{/* Entries of its `volumes`. */}}
{{- define "penstock.birdVolumes" -}}
- name: bird-socket
  emptyDir: {}
- name: bird-config
  {{- if .configSecret }}
  secret: {secretName: {{ .configSecret | quote }}}
  {{- else }}
  downwardAPI:
    items:
      - path: bird.conf
        fieldRef: {fieldPath: "metadata.annotations['penstock.dev/bird.conf']"}
  {{- end }}
{{- end }}
