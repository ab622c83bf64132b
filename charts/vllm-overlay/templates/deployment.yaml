{{- include "overlay.checks" . -}}
{{- $scheme := include "overlay.scheme" . -}}
{{- $unlistSeconds := 5 -}}
{{- $teardownSeconds := 30 -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "overlay.metadata" . | nindent 2 }}
spec:
  replicas: {{ int .Values.replicas }}
  # An old pod goes before its successor comes, as the successor may need its GPUs.
  strategy:
    type: RollingUpdate
    rollingUpdate:
      maxSurge: 0
      maxUnavailable: 1
  # The old pod's drain, ten minutes to pull the image, and the start.
  progressDeadlineSeconds: {{ add .Values.drainSeconds 600 .Values.startupSeconds }}
  selector:
    matchLabels:
      {{- include "overlay.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "overlay.textMap" (merge (include "overlay.selector" . | fromYaml) (.Values.podLabels | default dict)) | nindent 8 }}
      {{- with .Values.podAnnotations }}
      annotations:
        {{- include "overlay.textMap" . | nindent 8 }}
      {{- end }}
    spec:
      # A Service named vllm would set VLLM_PORT to a URL, which vLLM refuses.
      enableServiceLinks: false
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: {{ add $unlistSeconds .Values.drainSeconds $teardownSeconds }}
      {{- range $key := list "runtimeClassName" "priorityClassName" "serviceAccountName" "imagePullSecrets" "affinity" "tolerations" }}
      {{- with get $.Values $key }}
      {{- dict $key . | toYaml | nindent 6 }}
      {{- end }}
      {{- end }}
      {{- with .Values.nodeSelector }}
      nodeSelector:
        {{- include "overlay.textMap" . | nindent 8 }}
      {{- end }}
      {{- with .Values.podSecurityContext }}
      securityContext:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      containers:
        - name: vllm
          image: {{ include "overlay.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            {{- include "overlay.args" . | trim | nindent 12 }}
          env:
            {{- include "overlay.env" . | trim | nindent 12 }}
          {{- with .Values.envFrom }}
          envFrom:
            {{- toYaml . | nindent 12 }}
          {{- end }}
          ports:
            - name: http
              containerPort: 8000
          resources:
            {{- include "overlay.resources" . | nindent 12 }}
          {{- with .Values.securityContext }}
          securityContext:
            {{- toYaml . | nindent 12 }}
          {{- end }}
          terminationMessagePolicy: FallbackToLogsOnError
          startupProbe:
            httpGet: {path: /health, port: http, scheme: {{ $scheme }}}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: {{ add1 (div (add .Values.startupSeconds 9) 10) }}
          # /health fails on a hung engine, and waits for neither a busy nor a sleeping one.
          livenessProbe:
            httpGet: {path: /health, port: http, scheme: {{ $scheme }}}
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: 6
            # A hung engine has nothing to drain.
            terminationGracePeriodSeconds: {{ $teardownSeconds }}
          readinessProbe:
            httpGet: {path: {{ .Values.readinessPath }}, port: http, scheme: {{ $scheme }}}
            periodSeconds: 10
            # vLLM gives its engine 20 s to answer.
            timeoutSeconds: 25
            failureThreshold: 3
          lifecycle:
            # vLLM refuses new requests from SIGTERM on, so the Service must drop the pod first.
            preStop:
              exec:
                command: [sleep, {{ quote $unlistSeconds }}]
          volumeMounts:
            - name: cache
              mountPath: /home/vllm
            - name: shm
              mountPath: /dev/shm
            - name: tmp
              mountPath: /tmp
            {{- with .Values.extraVolumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
      volumes:
        - name: cache
          {{- if or .Values.cache.size .Values.cache.existingClaim }}
          persistentVolumeClaim:
            claimName: {{ .Values.cache.existingClaim | default (include "overlay.name" .) | quote }}
          {{- else }}
          emptyDir: {}
          {{- end }}
        - name: shm
          emptyDir:
            medium: Memory
            sizeLimit: {{ .Values.shmSize | default (printf "%dGi" (add 2 (include "overlay.gpus" .))) }}
        - name: tmp
          emptyDir: {}
        {{- with .Values.extraVolumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
