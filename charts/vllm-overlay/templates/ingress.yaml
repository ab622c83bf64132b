{{- $ingress := .Values.ingress -}}
{{- if $ingress.enabled -}}
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  {{- include "overlay.metadata" . | nindent 2 }}
  {{- with $ingress.annotations }}
  annotations:
    {{- include "overlay.textMap" . | nindent 4 }}
  {{- end }}
spec:
  {{- with $ingress.className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  {{- with $ingress.tlsSecretName }}
  tls:
    - secretName: {{ quote . }}
      {{- with $ingress.host }}
      hosts: [{{ quote . }}]
      {{- end }}
  {{- end }}
  rules:
    - http:
        paths:
          {{- range $ingress.paths }}
          - path: {{ quote . }}
            pathType: Prefix
            backend:
              service:
                name: {{ include "overlay.name" $ | quote }}
                port:
                  name: http
          {{- end }}
      {{- with $ingress.host }}
      host: {{ quote . }}
      {{- end }}
{{- end }}
