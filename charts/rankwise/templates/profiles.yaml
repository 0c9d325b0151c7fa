{{- $profiles := .Values.profiles | default dict }}
{{- $default := .Values.defaultProfile | default "" }}
{{- if and $default (not (hasKey $profiles $default)) }}
{{- fail (printf "defaultProfile is %q, but profiles has no such entry" $default) }}
{{- end }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "rankwise.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "rankwise.labels" . | nindent 4 }}
data:
  values.yaml: {{ dict "profiles" $profiles "defaultProfile" $default | toYaml | quote }}
