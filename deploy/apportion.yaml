# The scheduler, with the least access that it works with. See docs/kubernetes.md.
apiVersion: v1
kind: Namespace
metadata:
  name: yunikorn
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: apportion
  namespace: yunikorn
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: apportion
rules:
  - apiGroups: [""]
    resources: [nodes, namespaces]
    verbs: [list, watch]
  - apiGroups: [scheduling.k8s.io]
    resources: [priorityclasses]
    verbs: [list, watch]
  - apiGroups: [storage.k8s.io]
    resources: [storageclasses]
    verbs: [list, watch]
  # patch: chooses a volume or a node for a WaitForFirstConsumer claim.
  - apiGroups: [""]
    resources: [persistentvolumes, persistentvolumeclaims]
    verbs: [list, watch, patch]
  # get: after a refused binding. create: placeholders. delete: placeholders and victims of preemption.
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch, get, create, delete]
  - apiGroups: [""]
    resources: [pods/binding]
    verbs: [create]
  # Fails rejected pods, and sets the condition that autoscalers act on.
  - apiGroups: [""]
    resources: [pods/status]
    verbs: [patch]
  # A placeholder's owner reference needs it where OwnerReferencesPermissionEnforcement is on.
  - apiGroups: [""]
    resources: [pods/finalizers]
    verbs: [update]
  - apiGroups: [events.k8s.io]
    resources: [events]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: apportion
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: apportion}
subjects:
  - {kind: ServiceAccount, name: apportion, namespace: yunikorn}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: apportion
  namespace: yunikorn
rules:
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [yunikorn-defaults, yunikorn-configs]
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: apportion
  namespace: yunikorn
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: apportion}
subjects:
  - {kind: ServiceAccount, name: apportion, namespace: yunikorn}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: apportion
  namespace: yunikorn
spec:
  # There is no leader election: two copies would overbook nodes.
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels: {app.kubernetes.io/name: apportion}
  template:
    metadata:
      labels: {app.kubernetes.io/name: apportion}
    spec:
      serviceAccountName: apportion
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: scheduler
          image: apportion:0.1.0  # Build it from deploy/Dockerfile, and put your registry in front.
          # The dashboard listens on the pod's loopback address, which `kubectl port-forward` reaches.
          args: [kubernetes, --namespace=$(NAMESPACE)]
          env:
            - name: NAMESPACE
              valueFrom:
                fieldRef: {fieldPath: metadata.namespace}
          resources:
            requests: {cpu: 500m, memory: 512Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
