{{- if .Values.serviceMonitor.enabled -}}
{{- $metadata := include "overlay.metadata" . | fromYaml -}}
{{- $_ := merge $metadata.labels (include "overlay.textMap" .Values.serviceMonitor.labels | fromYaml) -}}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  {{- toYaml $metadata | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "overlay.selector" . | nindent 6 }}
  endpoints:
    - port: http
      path: /metrics
      scheme: {{ include "overlay.scheme" . | lower }}
      interval: {{ .Values.serviceMonitor.interval }}
      {{- with .Values.serviceMonitor.tlsConfig }}
      tlsConfig:
        {{- toYaml . | nindent 8 }}
      {{- end }}
{{- end }}
