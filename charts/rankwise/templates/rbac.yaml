apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ include "rankwise.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "rankwise.labels" . | nindent 4 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ include "rankwise.name" . }}
  labels: {{- include "rankwise.labels" . | nindent 4 }}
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
  - apiGroups: [""]
    resources: [services]
    verbs: [get, create, patch]
  - apiGroups: [""]
    resources: [configmaps]
    verbs: [get, create]
  - apiGroups: [""]
    resources: [secrets]
    verbs: [create]
  # List, because only an event tells why a pod's volume cannot be mounted.
  - apiGroups: [""]
    resources: [events]
    verbs: [list, create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ include "rankwise.name" . }}
  labels: {{- include "rankwise.labels" . | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: {{ include "rankwise.name" . }}
subjects:
  - kind: ServiceAccount
    name: {{ include "rankwise.name" . }}
    namespace: {{ .Release.Namespace | quote }}
