"""The resource manager for a Kubernetes cluster."""
