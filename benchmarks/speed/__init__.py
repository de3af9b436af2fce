"""Every public feature, timed beside its fastest peer."""
