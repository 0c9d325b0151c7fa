{{- if not .Values.existingKeySecret }}
{{- $name := printf "%s-key" (include "rankwise.name" .) }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "rankwise.labels" . | nindent 4 }}
  annotations:
    # Jobs outlive an uninstall, and the next install needs this key to talk to them.
    helm.sh/resource-policy: keep
data:
  key: {{ lookup "v1" "Secret" .Release.Namespace $name | dig "data" "key" (randAlphaNum 48 | b64enc) }}
{{- end }}
