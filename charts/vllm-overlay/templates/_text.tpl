{{/* Any value as text. JSON spells 1000000 out, where toString gives 1e+06. */}}
{{- define "overlay.text" -}}
{{- if kindIs "string" . }}{{ . }}{{ else }}{{ toRawJson . }}{{ end -}}
{{- end -}}

{{/*
An argument or a variable's value, so that the process gets it as written. The kubelet expands $(NAME)
and turns $$ into $, and Helm deletes the words "<no value>" from what it renders.
*/}}
{{- define "overlay.literal" -}}
{{- include "overlay.text" . | replace "$" "$$" | quote | replace "<no value>" "\\x3cno value>" -}}
{{- end -}}

{{/* Labels, annotations or a node selector. `--set` makes numbers and booleans, which Kubernetes refuses. */}}
{{- define "overlay.textMap" -}}
{{- $texts := dict -}}
{{- range $key, $value := . -}}
{{- if not (kindIs "invalid" $value) }}{{ $_ := set $texts $key (include "overlay.text" $value) }}{{ end -}}
{{- end -}}
{{- toYaml $texts -}}
{{- end -}}
