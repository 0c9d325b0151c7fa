{{- if .Values.aggregateRoles }}
# Kubernetes passes view's rights on to edit, and edit's to admin.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ .Release.Name }}-view
  labels: {{- include "rankwise.labels" . | nindent 4 }}
    rbac.authorization.k8s.io/aggregate-to-view: "true"
rules:
  - apiGroups: [rankwise.dev]
    resources: [trainingjobs, trainingjobs/status, trainingjobs/scale]
    verbs: [get, list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ .Release.Name }}-edit
  labels: {{- include "rankwise.labels" . | nindent 4 }}
    rbac.authorization.k8s.io/aggregate-to-edit: "true"
rules:
  - apiGroups: [rankwise.dev]
    resources: [trainingjobs]
    verbs: [create, update, patch, delete, deletecollection]
  - apiGroups: [rankwise.dev]
    resources: [trainingjobs/scale]
    verbs: [update, patch]
{{- end }}
