{{- define "rankwise.name" -}}
{{ .Release.Name }}-operator
{{- end }}

{{- define "rankwise.selector" -}}
app.kubernetes.io/name: rankwise
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "rankwise.labels" -}}
{{ include "rankwise.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{- define "rankwise.metadata" -}}
name: {{ include "rankwise.name" . }}
namespace: {{ .Release.Namespace | quote }}
labels: {{- include "rankwise.labels" . | nindent 2 }}
{{- end }}

{{/* What the operator reads when it starts. */}}
{{- define "rankwise.values" -}}
{{ pick .Values "profiles" "defaultProfile" "networkPolicy" | merge (dict "releaseNamespace" .Release.Namespace) | toYaml }}
{{- end }}
