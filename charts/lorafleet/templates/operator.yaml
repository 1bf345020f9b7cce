{{- $name := include "lorafleet.name" . }}
{{- $store := .Values.operator.store }}
{{- $selector := include "lorafleet.selector" (list . "operator") }}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "lorafleet.metadata" (list . "operator" "-operator") | nindent 2 }}
spec:
  replicas: 1
  # Two operators must not run at once. Serving does not need one meanwhile.
  strategy: {type: Recreate}
  selector:
    matchLabels: {{- $selector | nindent 6 }}
  template:
    metadata:
      labels: {{- $selector | nindent 8 }}
      annotations: {{ toJson .Values.operator.podAnnotations }}
    spec:
      {{- include "lorafleet.podSpec" (list . .Values.operator) | nindent 6 }}
      serviceAccountName: {{ $name }}-operator
      containers:
        - name: operator
          image: {{ include "lorafleet.image" (list . "cpu") | quote }}
          args:
            - operator
            - --host=$(POD_IP)
            - --store=/var/lib/lorafleet
            - --local-root=/srv/lorafleet
            - --admin-token-secret={{ include "lorafleet.adminSecret" . }}
          env:
            - name: POD_IP
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
            {{- include "lorafleet.hubToken" .Values.hubToken.adaptersSecret | nindent 12 }}
            {{- with .Values.operator.env }}{{ toYaml . | nindent 12 }}{{ end }}
          resources: {{ toJson .Values.operator.resources }}
          {{- include "lorafleet.container" . | nindent 10 }}
          {{- include "lorafleet.serving" (list 8080 "/health" 120) | nindent 10 }}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
            - {name: store, mountPath: /var/lib/lorafleet}
            {{- range $volume, $_ := .Values.operator.volumes }}
            - {name: source-{{ $volume }}, mountPath: /srv/lorafleet/volumes/{{ $volume }}, readOnly: true}
            {{- end }}
      volumes:
        - {name: tmp, emptyDir: {}}
        - name: store
          {{- if $store.persistent }}
          persistentVolumeClaim:
            claimName: {{ $store.existingClaim | default (print $name "-store") | quote }}
          {{- else }}
          emptyDir: {}
          {{- end }}
        {{- range $volume, $source := .Values.operator.volumes }}
        {{- /* Or the kubelet would hand the files of a team's volume to this pod's fsGroup. */}}
        {{- $source = deepCopy $source }}
        {{- range pick $source "persistentVolumeClaim" "csi" "nfs" }}{{ $_ := set . "readOnly" true }}{{ end }}
        - {{ merge (dict "name" (print "source-" $volume)) $source | toJson }}
        {{- end }}
{{- if and $store.persistent (not $store.existingClaim) }}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {{- include "lorafleet.metadata" (list . "operator" "-store") | nindent 2 }}
  annotations:
    helm.sh/resource-policy: keep
    argocd.argoproj.io/sync-options: Delete=false,Prune=false
spec:
  accessModes: [ReadWriteOnce]
  {{- with $store.storageClass }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests: {storage: {{ quote $store.size }}}
{{- end }}
