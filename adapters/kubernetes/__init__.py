"""The resource manager behind `apportion kubernetes`. It needs the extra `kubernetes`, and has no public names."""
