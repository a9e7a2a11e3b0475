"""The resource manager's side of applications and tasks."""
