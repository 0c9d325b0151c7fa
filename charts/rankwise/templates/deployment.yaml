apiVersion: apps/v1
kind: Deployment
metadata: {{- include "rankwise.metadata" . | nindent 2 }}
spec:
  replicas: {{ .Values.replicas }}
  selector:
    matchLabels: {{- include "rankwise.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- merge (include "rankwise.labels" . | fromYaml) .Values.podLabels | toYaml | nindent 8 }}
      {{- $checksum := dict "rankwise.dev/values" (include "rankwise.values" . | sha256sum) }}
      annotations: {{- merge $checksum .Values.podAnnotations | toYaml | nindent 8 }}
    spec:
      serviceAccountName: {{ include "rankwise.name" . }}
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "rankwise.selector" . | nindent 14 }}
      containers:
        - name: operator
          image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            - --key-file=/etc/rankwise/key/key
            - --values=/etc/rankwise/values/values.yaml
            - --health-port=8080
            - --health-host=$(POD_IP)
            - --lease={{ .Release.Namespace }}/{{ include "rankwise.name" . }}
            - --identity=$(POD_NAME)
            - --log-format={{ .Values.logFormat }}
            {{- range .Values.watchNamespaces }}
            - --namespace={{ . }}
            {{- end }}
            {{- if .Values.debug }}
            - --debug
            {{- end }}
          env:
            - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
            - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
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
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "rankwise.metadata" . | nindent 2 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "rankwise.selector" . | nindent 6 }}
