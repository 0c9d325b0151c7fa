{{- $metadata := include "rankwise.metadata" . | fromYaml }}
{{- $_ := merge $metadata.labels (.Values.monitoring.labels | default dict) -}}
apiVersion: v1
kind: Service
metadata: {{- include "rankwise.metadata" . | nindent 2 }}
spec:
  selector: {{- include "rankwise.selector" . | nindent 4 }}
  ports:
    - {name: metrics, port: 8080, targetPort: health}
{{- if .Values.monitoring.serviceMonitor }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata: {{- toYaml $metadata | nindent 2 }}
spec:
  selector:
    matchLabels: {{- include "rankwise.selector" . | nindent 6 }}
  endpoints:
    # So that `namespace` stays the job's, and does not become the operator's.
    - {port: metrics, honorLabels: true}
{{- end }}
{{- if .Values.monitoring.alerts }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata: {{- toYaml $metadata | nindent 2 }}
spec: {{- .Files.Get "files/alerts.yaml" | nindent 2 }}
{{- end }}
{{- if .Values.monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $metadata.name }}-dashboard
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- merge (dict) $metadata.labels (dict "grafana_dashboard" "1") | toYaml | nindent 4 }}
data:
  rankwise.json: {{ .Files.Get "files/dashboard.json" | quote }}
{{- end }}
