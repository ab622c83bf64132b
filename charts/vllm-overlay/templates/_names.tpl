{{/* A release's name may hold dots or start with a digit. A Service's may not. */}}
{{- define "overlay.name" -}}
{{- $name := .Release.Name -}}
{{- if not (regexMatch "^[a-z][a-z0-9-]*$" $name) -}}
{{- $name = printf "vllm-%s-%s" ($name | replace "." "-" | trunc 50) ($name | sha256sum | trunc 6) -}}
{{- end -}}
{{- $name -}}
{{- end -}}

{{- define "overlay.selector" -}}
app.kubernetes.io/name: vllm-overlay
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{- define "overlay.metadata" -}}
name: {{ include "overlay.name" . | quote }}
namespace: {{ .Release.Namespace | quote }}
labels:
  {{- include "overlay.selector" . | nindent 2 }}
  app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
  app.kubernetes.io/managed-by: {{ .Release.Service }}
  helm.sh/chart: {{ printf "%s-%s" .Chart.Name .Chart.Version | replace "+" "_" }}
{{- end -}}

{{- define "overlay.image" -}}
{{- $image := .Values.image -}}
{{- if $image.digest -}}
{{ $image.repository }}@{{ $image.digest }}
{{- else -}}
{{ $image.repository }}:{{ include "overlay.text" ($image.tag | default .Chart.AppVersion) }}
{{- end -}}
{{- end -}}
