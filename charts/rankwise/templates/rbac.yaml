{{- define "rankwise.subjects" -}}
- kind: ServiceAccount
  name: {{ include "rankwise.name" . }}
  namespace: {{ .Release.Namespace | quote }}
{{- end -}}
apiVersion: v1
kind: ServiceAccount
metadata: {{- include "rankwise.metadata" . | nindent 2 }}
{{- range $namespace := .Values.watchNamespaces | default (list "") }}
{{- $kind := ternary "ClusterRole" "Role" (empty $namespace) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
metadata:
  name: {{ include "rankwise.name" $ }}
  {{- with $namespace }}
  namespace: {{ quote . }}
  {{- end }}
  labels: {{- include "rankwise.labels" $ | nindent 4 }}
rules:
  # Delete is for ttlSecondsAfterFinished.
  - apiGroups: [rankwise.dev]
    resources: [trainingjobs]
    verbs: [get, list, watch, delete]
  - apiGroups: [rankwise.dev]
    resources: [trainingjobs/status]
    verbs: [update, patch]
  # Some clusters, OpenShift among them, ask for this of whoever sets blockOwnerDeletion.
  - apiGroups: [rankwise.dev]
    resources: [trainingjobs/finalizers]
    verbs: [update]
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch, create, patch, delete]
  # Delete, from here on, is for a job that is suspended or requeued.
  - apiGroups: [""]
    resources: [services]
    verbs: [get, create, patch, delete]
  - apiGroups: [""]
    resources: [configmaps]
    verbs: [get, create, delete]
  # Patch is for a job whose size is changed.
  - apiGroups: [scheduling.volcano.sh, scheduling.x-k8s.io]
    resources: [podgroups]
    verbs: [create, patch, delete]
  - apiGroups: [kueue.x-k8s.io]
    resources: [workloads]
    verbs: [delete]
  - apiGroups: [""]
    resources: [secrets]
    verbs: [create]
  # List, because only an event tells why a pod's volume cannot be mounted.
  - apiGroups: [""]
    resources: [events]
    verbs: [list, create]
  {{- if $.Values.networkPolicy.enabled }}
  - apiGroups: [networking.k8s.io]
    resources: [networkpolicies]
    verbs: [create]
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata:
  name: {{ include "rankwise.name" $ }}
  {{- with $namespace }}
  namespace: {{ quote . }}
  {{- end }}
  labels: {{- include "rankwise.labels" $ | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: {{ $kind }}
  name: {{ include "rankwise.name" $ }}
subjects: {{- include "rankwise.subjects" $ | nindent 2 }}
{{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ include "rankwise.name" . }}-lease
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "rankwise.labels" . | nindent 4 }}
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [{{ include "rankwise.name" . }}]
    verbs: [get, update]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ include "rankwise.name" . }}-lease
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "rankwise.labels" . | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: {{ include "rankwise.name" . }}-lease
subjects: {{- include "rankwise.subjects" . | nindent 2 }}
