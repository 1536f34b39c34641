"""What an operator watches: the status of the service, its Prometheus metrics, and drift in quality by scanner."""
