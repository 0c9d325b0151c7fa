{{- $profiles := .Values.profiles | default dict }}
{{- $default := .Values.defaultProfile | default "" }}
{{- if and $default (not (hasKey $profiles $default)) }}
{{- fail (printf "defaultProfile is %q, but profiles has no such entry" $default) }}
{{- end }}
apiVersion: v1
kind: ConfigMap
metadata: {{- include "rankwise.metadata" . | nindent 2 }}
data:
  values.yaml: {{ include "rankwise.values" . | quote }}
