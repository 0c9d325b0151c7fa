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
