"""Who asks. Each adapter is a resource manager: it sends the public messages and reads views."""
