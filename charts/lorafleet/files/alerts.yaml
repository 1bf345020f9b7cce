groups:
  - name: lorafleet
    rules:
      - alert: LorafleetPoolHasNoPods
        expr: max by (namespace, pool) (lorafleet_pool_pods) == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Adapters ask for the pool {{ $labels.pool }}, and none of its pods takes requests.
      - alert: LorafleetRequestsUnserved
        expr: sum by (namespace) (rate(lorafleet_requests_unserved_total[5m])) > 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: Requests are getting 503, since no pod answers them. See `lorafleet status`.
      - alert: LorafleetEngineErrors
        expr: |
          sum by (namespace, model) (rate(lorafleet_requests_total{outcome=~"engine_error|failed"}[5m]))
            / sum by (namespace, model) (rate(lorafleet_requests_total[5m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Over 5% of the requests for {{ $labels.model }} fail in the engine.
      - alert: LorafleetAdaptersStalled
        expr: sum by (namespace, pool, reason) (lorafleet_adapters{stalled="true", reason!="Suspended"}) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} adapters are stalled with {{ $labels.reason }}. See `kubectl get lora -o wide`."
      - alert: LorafleetAdaptersNotReady
        expr: sum by (namespace, pool, reason) (lorafleet_adapters{stalled="false", reason!="Serving"}) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} adapters have been at {{ $labels.reason }} for a long time."
      - alert: LorafleetReplicasMissing
        expr: max by (namespace) (lorafleet_replicas_missing) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Adapters lack {{ $value }} of their replicas.
      - alert: LorafleetQueueIsLong
        expr: sum by (namespace, model_name) (vllm:num_requests_waiting) > sum by (namespace, model_name) (vllm:num_requests_running)
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: More requests wait than run on the pods of {{ $labels.model_name }}. Add pods.
      - alert: LorafleetSlowPath
        expr: count by (namespace, mechanisms) (lorafleet_slow_paths > 0)
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} pods run without {{ $labels.mechanisms }}, and so are slow. Their logs give the cause after SLOW PATH."
      - alert: LorafleetOperatorIsDown
        expr: count by (namespace) (lorafleet_requests_unserved_total) unless count by (namespace) (lorafleet_replicas_missing)
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: No operator reports. Serving goes on, but nothing is updated or repaired.
      - alert: LorafleetScrapesFail
        expr: max by (namespace, app_kubernetes_io_component) (up{job=~".*lorafleet.*"}) == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: No {{ $labels.app_kubernetes_io_component }} pod can be scraped. If they run, check networkPolicy.scrapers and the API key `_metrics`.
