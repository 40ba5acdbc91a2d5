# For a Prometheus in the cluster that has no operator. It does what the chart's PodMonitor does.
scrape_configs:
  - job_name: csi-node-agent
    kubernetes_sd_configs:
      - role: pod
        selectors:
          - role: pod
            label: app.kubernetes.io/part-of=csi-node-agent
    relabel_configs:
      - action: keep
        source_labels: [__meta_kubernetes_pod_container_port_name]
        regex: http
      - source_labels: [__meta_kubernetes_pod_node_name]
        target_label: node
