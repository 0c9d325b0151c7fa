apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "rankwise.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "rankwise.labels" . | nindent 4 }}
spec:
  # There is no leader election, so one operator stops before the next starts. Jobs run on.
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels: {{- include "rankwise.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- merge (include "rankwise.labels" . | fromYaml) .Values.podLabels | toYaml | nindent 8 }}
      {{- /* The operator reads its profiles when it starts. */}}
      {{- $checksum := dict "rankwise.dev/profiles" (list .Values.profiles .Values.defaultProfile | toJson | sha256sum) }}
      annotations: {{- merge $checksum .Values.podAnnotations | toYaml | nindent 8 }}
    spec:
      serviceAccountName: {{ include "rankwise.name" . }}
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: operator
          image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            - --key-file=/etc/rankwise/key/key
            - --values=/etc/rankwise/values/values.yaml
            - --health-port=8080
            - --health-host=$(POD_IP)
            {{- if .Values.debug }}
            - --debug
            {{- end }}
          env:
            - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
          ports:
            - {name: health, containerPort: 8080}
          startupProbe:
            httpGet: {path: /healthz, port: health}
            periodSeconds: 1
            failureThreshold: 120
          readinessProbe:
            httpGet: {path: /healthz, port: health}
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: health}
            timeoutSeconds: 5
            failureThreshold: 6
          resources: {{- toYaml .Values.resources | nindent 12 }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: key, mountPath: /etc/rankwise/key, readOnly: true}
            - {name: values, mountPath: /etc/rankwise/values, readOnly: true}
      volumes:
        - name: values
          configMap:
            name: {{ include "rankwise.name" . }}
        - name: key
          secret:
            secretName: {{ .Values.existingKeySecret | default (printf "%s-key" (include "rankwise.name" .)) | quote }}
      {{- range $field := list "imagePullSecrets" "nodeSelector" "tolerations" "affinity" "priorityClassName" }}
      {{- with get $.Values $field }}
      {{ $field }}: {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- end }}
