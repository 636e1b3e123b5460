{{- /* Not in crds/, which Helm never upgrades. */ -}}
{{ .Files.Get "crds.yaml" }}
