{{- if .Values.networkPolicy.enabled }}
{{- range $component := list "operator" "router" "pool" }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "lorafleet.metadata" (list $ $component (print "-" $component)) | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "lorafleet.selector" (list $ $component) | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: http}]
      from:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: lorafleet, app.kubernetes.io/instance: {{ quote $.Release.Name }}}
        {{- with $.Values.networkPolicy.scrapers }}{{ toYaml . | nindent 8 }}{{ end }}
    {{- if eq $component "router" }}
    - ports: [{port: http}]
      from: {{ toJson $.Values.networkPolicy.clients }}
    {{- end }}
{{- end }}
{{- end }}
